"""Tensor maths, with no diffusers and no state."""
