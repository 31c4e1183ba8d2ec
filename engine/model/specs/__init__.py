"""The description of each kind of sublayer: its sizes, how it is split over ranks, and what it costs.

The frontend imports these, so they must not import torch. The code that builds and runs a sublayer is therefore
in the file of the same name in `layers/`.
"""
