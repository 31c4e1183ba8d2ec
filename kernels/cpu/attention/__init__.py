"""Attention on a CPU.

`plan.py` divides a step's attention into tasks, and `paged.py` runs them. `online_softmax.py` has the arithmetic, and
`products.py` generates its inner loop. `bidirectional.py` runs an encoder's attention on the same kernel.
"""
