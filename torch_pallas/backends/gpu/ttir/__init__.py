"""The part of Triton IR that payloads use: building it, printing it and running it with NumPy."""
