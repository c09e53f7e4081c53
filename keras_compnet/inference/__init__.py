"""The forward pass for crops, and its export."""
