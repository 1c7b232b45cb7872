"""Matrix products for Linux: kernels written in Python and compiled for the host by LLVM."""
