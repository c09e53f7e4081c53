"""The loss, fine-tuning, and the stages of a `fit`."""
