"""The kernel set for CPUs, in Numba.

`kernel_set` implements the interface. Each operation has a file with its kernels, which are added to a
`recorder.Recorder` with keyword arguments. `program` replays a recording on threads. `layouts` defines the terms of a
matrix product, whose weights go through `packing`, `quantize` and `dequantize`.
"""
