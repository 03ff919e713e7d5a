"""Static analyses of a kernel's body. Each is an abstract domain for `ir.walk`."""
