"""How a call reaches its plan: eagerly, through the custom op, or captured by Dynamo."""
