"""The model: its description, which needs no torch, and the decoder that is built from that description.

Description: `config`, `families/`, `specs/`, `tensor_parallel`. The frontend imports these.
Decoder: `model`, `decoder`, `lm_head`, `layers/`, `builder`, `context`, `rope`. Only the executor imports these.
"""
