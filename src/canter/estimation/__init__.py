"""Off-policy evaluation: estimating a policy's value from another policy's episodes. NumPy only."""
