"""One attention kernel, the rules that it applies, and the tracing of torch functions into rules."""
