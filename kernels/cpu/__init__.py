"""The kernel set for CPUs, in Numba.

`kernel_set` implements the interface. Each operation has a file with its kernels, and a `record_` function that adds
them to a `recorder.Recorder`. `program` replays a recording on threads. `layouts` defines the terms of a matrix
product, whose weights go through `packing`, `quantize` and `dequantize`.
"""
