"""What a conversion needs of a layout."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.checkpoints.model.naming import Role
from cuquant.core.arrays import Shape
from cuquant.core.formats import Scheme


class Planned(NamedTuple):
    """A tensor that is to be stored."""

    shape: Shape
    scheme: Scheme | None  # None for a plain one


class Writer(Protocol):
    """A layout's writing side, for one model. Weights come in the shape that the model has them."""

    metadata: dict[str, str]  # for each file

    def keep_activations(self, scales: Collection[str]) -> set[str]:
        """Carry over how the source quantizes activations. Returns the scales with no place."""

    def plain_role(self, name: str) -> Role | None:
        """Why the layout's readers want a weight plain, though cuquant's own layout packs it."""

    def pieces(self, entry: Entry, is_quantized: bool) -> list[Entry]:
        """The entry, or the weights that the layout cuts it into."""

    def plan(self, pieces: Mapping[str, Planned]) -> None:
        """Comes before `store`, and raises a ValueError for what can be refused already."""

    def store(self, entry: Entry, tensor: Tensor) -> Mapping[str, Tensor]:
        """The tensors to write for a piece."""

    def quantization_config(self) -> dict[str, Any] | None:
        """What is true of all that was stored."""

    def readers(self) -> list[tuple[str, str]]:
        """Labelled lines that say what opens all that was stored."""
