"""Wrappers around a compiled program: 4-bit and 64-bit tensors, and the search for the first NaN."""
