"""Run a program of launches on torch tensors, for a GPU and for native code on the CPU."""
