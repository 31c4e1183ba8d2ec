"""The kernel set for CPUs, in Numba.

`kernel_set.py` implements the interface. Each operation has a file, whose `record_` function adds the operation's
kernels to a recording (`recorder.py`). `team.py` replays a recording on threads. `program.Grid` explains the four
parameters that every kernel starts with. `layouts.py` defines the terms of a matrix product. `Rows.live` holds the
number of rows that are not padding. A `..._kernel` function returns the kernel that is specialized for its arguments.
"""
