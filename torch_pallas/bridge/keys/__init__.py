"""What a program is cached under: the definition of a kernel, and the structure, statics and shapes of a call."""
