"""Run a kernel on each shard of its tensors, under torch_xla SPMD or on DTensors."""
