"""Generates the CPU kernels' inner loops as LLVM IR, and compiles them with Numba."""
