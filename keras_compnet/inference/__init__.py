"""The forward pass, for crops and for the boxes of a frame, and its export."""
