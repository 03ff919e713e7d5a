"""Kernels as people write them, each with a torch reference."""
