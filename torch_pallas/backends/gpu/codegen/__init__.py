"""Translate a kernel's body into Triton IR, one family of operations a file."""
