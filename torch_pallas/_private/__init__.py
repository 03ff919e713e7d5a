"""Every private JAX, torch, torch_xla and TorchTPU name that we use, and every version test."""
