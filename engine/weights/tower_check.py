"""Checks that a checkpoint has the tensors of its vision tower, by its files' headers and without torch.

The check runs before any process is started. So a model whose tower would not load can still be served, for text.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from chairlift.engine.errors import StartError
from chairlift.engine.model.families.family import TensorNaming
from chairlift.engine.model.specs.tower import COLOURS, Average, ConnectorStep, Normalise, Project, TowerSpec

CLIPPING_LIMITS = ("input_min", "input_max", "output_min", "output_max")


def check_tower_tensors(
    spec: TowerSpec, naming: TensorNaming, shapes: Mapping[str, Sequence[int]], embedding_size: int
) -> None:
    """`shapes` is by stored name. `embedding_size` is the decoder's hidden size.

    Only the shapes of the first and last matrices are checked here. They are wrong if the tower was taken from another
    model, or if its convolution is stored in another program's layout. The loader checks all the others.
    """
    check_names(spec, naming, shapes.keys())
    patch_embedding, output = map(naming.stored_name, ("patch_embedding.weight", "connector.out_proj.weight"))
    patch_shape = [spec.hidden_size] if spec.colours_last else [spec.hidden_size, COLOURS]
    for name, expected_start in ((patch_embedding, patch_shape), (output, [embedding_size])):
        if name in shapes and list(shapes[name][: len(expected_start)]) != expected_start:
            raise StartError(f"The tensor {name} has shape {list(shapes[name])}, which does not fit this model.")


def check_names(spec: TowerSpec, naming: TensorNaming, stored_names: Collection[str]) -> None:
    """A quantized matrix is stored as several tensors of one module, so any of them counts as its `weight`."""
    if not stored_names:
        raise StartError("The checkpoint has none of the tower's tensors.")
    has_fused_qkv = any("qkv" in name for name in stored_names)
    expected = [naming.stored_name(name) for name in tower_tensors(spec, has_fused_qkv)]
    stored_modules = {name.rpartition(".")[0] for name in stored_names}
    for name in expected:
        if name not in stored_names and name.removesuffix(".weight") not in stored_modules:
            raise StartError(f"The checkpoint lacks the tensor {name}.")
    expected_modules = tuple(name.removesuffix("weight") for name in expected if name.endswith(".weight"))
    for name in sorted(set(stored_names).difference(expected)):
        if not name.startswith(expected_modules):
            raise StartError(f"The checkpoint has tensors that this tower does not use, such as {name}.")


def tower_tensors(spec: TowerSpec, has_fused_qkv: bool) -> Iterator[str]:
    """Our names for the tensors that `model/tower.py` reads, apart from biases."""
    yield "patch_embedding.weight"
    if spec.patch_norm:
        yield "patch_norm.weight"
    if spec.positions != "none":
        yield "position_embedding.weight"

    projections = [f"attention.{part}_proj" for part in (["qkv", "o"] if has_fused_qkv else "qkvo")]
    projections += ["mlp.up_proj", "mlp.down_proj"] + ["mlp.gate_proj"] * spec.gated
    norms = ["attention_norm", "mlp_norm"]
    norms += ["attention_output_norm", "mlp_output_norm"] * spec.output_norms
    norms += ["attention.q_norm", "attention.k_norm"] * spec.head_norms
    for layer in range(spec.layers):
        yield from (f"layers.{layer}.{module}.weight" for module in projections + norms)
        if spec.clipped:
            yield from (f"layers.{layer}.{module}.{limit}" for module in projections for limit in CLIPPING_LIMITS)

    yield from connector_tensors("connector", spec.connector)
    for index in range(len(spec.deep_stack_layers)):
        yield from connector_tensors(f"deep_stack.{index}", spec.deep_stack_connector)


def connector_tensors(name: str, steps: tuple[ConnectorStep, ...]) -> Iterator[str]:
    for step in steps:
        match step:
            case Normalise():
                yield f"{name}.norm.weight"
            case Project():
                yield f"{name}.{step.name}.weight"
            case Average(standardise=True):
                yield from (f"{name}.mean", f"{name}.scale")
