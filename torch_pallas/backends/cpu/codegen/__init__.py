"""Write a call as LLVM IR."""
