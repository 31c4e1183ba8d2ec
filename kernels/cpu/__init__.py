"""The kernel set for CPUs, in Numba."""
