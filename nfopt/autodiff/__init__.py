"""Sparse gradients from an unmodified model. `grad` explains the method."""
