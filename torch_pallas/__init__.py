"""Call JAX Pallas kernels on PyTorch tensors."""
