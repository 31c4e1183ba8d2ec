"""How each kind of sublayer is built and run. Each kind's spec is in the file of the same name in `specs/`.

Each file has a class that is a `decoder.Sublayer`, and a function `build` with the arguments of `build_sublayer`.
"""

import importlib

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.decoder import Sublayer
from chairlift.engine.model.specs.sublayer import SublayerSpec
from chairlift.kernels.interface import Norm


def build_sublayer(spec: SublayerSpec, builder: LayerBuilder, layer: int, norm: Norm) -> Sublayer:
    """`layer` is the index of the decoder layer, and the sublayer reads the residual stream through `norm`."""
    module = importlib.import_module(f"{__name__}.{spec.__struct_config__.tag}")
    sublayer: Sublayer = module.build(spec, builder, layer, norm)
    return sublayer
