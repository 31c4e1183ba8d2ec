"""Hands a checkpoint's tensors to the layers, checking each tensor's shape and that no tensor is left unused."""

from collections.abc import Callable, Sequence

from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.weights.readers import CheckpointReader
from chairlift.kernels.weight import Weight

MAX_NAMES_SHOWN = 3


class CheckpointWeights:
    """The `WeightSource` of an unsharded model. `on_progress` is called with a line of progress for each tensor."""

    def __init__(self, reader: CheckpointReader, on_progress: Callable[[str], None]) -> None:
        self._reader = reader
        self._on_progress = on_progress

    def __contains__(self, name: str) -> bool:
        return name in self._reader

    def matrix(self, name: str, rows: int, inputs: int, parts: Sequence[int] = ()) -> Weight:
        """`parts` has the row counts of a fused matrix's parts, such as Q, K and V, which are sharded separately."""
        matrix = self._shard_matrix(self._reader.matrix(name), parts or [rows], inputs)
        self._check_shape(name, matrix.shape, (rows, inputs))
        self._report_progress()
        return matrix

    def vector(self, name: str, *shape: int, parts: Sequence[int] = ()) -> Tensor:
        """An unquantized tensor, of any number of dimensions."""
        tensor = self._shard_rows(self._reader.tensor(name), parts or shape[:1])
        self._check_shape(name, tensor.shape, shape)
        self._report_progress()
        return tensor

    def output_bias(self, name: str, size: int) -> Tensor:
        """The bias of a row-parallel projection, which only one rank may add."""
        return self.vector(name, size)

    def skip(self, module: str) -> None:
        """Count a module's tensors as used, without reading them."""
        prefix = f"{self._reader.stored_name(module)}."
        self._reader.unread -= {name for name in self._reader.unread if name.startswith(prefix)}

    def check_all_used(self) -> None:
        unused = sorted(self._reader.unread)
        if len(unused) > MAX_NAMES_SHOWN:
            unused = [*unused[:MAX_NAMES_SHOWN], "..."]
        if unused:
            raise StartError(f"The checkpoint has tensors that this architecture does not use: {', '.join(unused)}")

    def _shard_matrix(self, matrix: Weight, parts: Sequence[int], inputs: int) -> Weight:
        """Subclasses override this method and `_shard_rows` to cut a stored tensor to the requested shape."""
        return matrix

    def _shard_rows(self, tensor: Tensor, parts: Sequence[int]) -> Tensor:
        return tensor

    def _check_shape(self, name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
        if list(shape) != list(expected):
            stored_name = self._reader.stored_name(name)
            raise StartError(f"The tensor {stored_name} has shape {list(shape)}; the config implies {list(expected)}.")

    def _report_progress(self) -> None:
        self._on_progress(f"Loading weights: {1 - len(self._reader.unread) / self._reader.tensor_count:.0%}")


class ResizedVocabulary(CheckpointWeights):
    """Resizes a draft model's vocabulary to the main model's. Models that share a tokenizer may pad it differently.

    Each matrix that has a row for every token is cut to the requested size, or padded with rows of zeros.
    """

    def __init__(self, reader: CheckpointReader, on_progress: Callable[[str], None], stored_vocab_size: int) -> None:
        super().__init__(reader, on_progress)
        self._stored_vocab_size = stored_vocab_size

    def _shard_matrix(self, matrix: Weight, parts: Sequence[int], inputs: int) -> Weight:
        return matrix.rows(0, sum(parts)) if matrix.shape[0] == self._stored_vocab_size else matrix
