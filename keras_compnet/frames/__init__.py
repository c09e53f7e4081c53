"""The boxes of a whole frame: their masks and depth order, how those are learnt, and their forward pass."""
