"""64-bit types, in programs that must compute in 32 bits."""
