"""The model: its description, which needs no torch, and the decoder that is built from that description.

The description is `config`, `families/`, `specs/` and `tensor_parallel`, which the frontend imports too.
Everything else needs torch, so only the executor imports it. Start reading at `decoder`.
"""
