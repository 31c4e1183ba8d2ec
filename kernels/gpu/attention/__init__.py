"""PagedAttention. A "span" is up to one tile of consecutive tokens of one sequence, such as a single decode.

`plan.py` divides a step's spans between the kernels of `decode.py` and `prefill.py`. Both kernels run the loop in
`online_softmax.py`, can split a span's keys among programs (split-K), and end in `merge.py`. A tile's rows are all the
query heads of one KV head, for as many tokens as fit, so keys are read once for the group.
"""
