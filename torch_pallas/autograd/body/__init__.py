"""A small SSA form of a kernel's body that is easy to differentiate, and the passes over it."""
