"""PagedAttention. `plan` shares out a step's spans between the kernels of `decode` and `prefill`.

Both run the loop in `online_softmax`, can split a span's keys among programs (split-K), and end in `merge`.
A tile's rows are all the query heads of one KV head, for as many tokens as fit, so keys are read once for the group.
"""
