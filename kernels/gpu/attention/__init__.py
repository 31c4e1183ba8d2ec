"""PagedAttention. Prompt chunks (`prefill`) and decodes (`decode`) have a kernel each, around one inner loop.

A tile's rows are all the query heads of one KV head, for as many tokens as fit, so keys are read once for the group.
"""
