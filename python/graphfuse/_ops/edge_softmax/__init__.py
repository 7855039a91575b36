"""The softmax over each target's edges."""
