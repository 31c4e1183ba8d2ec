"""The kernel set for NVIDIA GPUs, in Triton. Start at `kernel_set.py`.

Each private kernel sits beside the function that launches it. A "program" is one instance of a kernel: a CUDA thread
block. A "product" is a matrix multiplication. `live` points to the number of rows in use, and later rows are padding.

`present` and `inside` are the masks of loads and stores.

A parameter in capitals is a compile-time constant, so Triton compiles a separate variant for each of its values.
Related arguments travel together: tensors in a NamedTuple, and constants in a frozen dataclass. Neither may have a
field named `values` or `type`, because Triton reserves those names.
"""
