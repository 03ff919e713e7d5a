"""Running a repaired program on torch tensors: everything but what `runtime` asks of the card itself."""
