"""The ways from a call of a kernel to its plan: eager, through the custom op, or captured by Dynamo."""
