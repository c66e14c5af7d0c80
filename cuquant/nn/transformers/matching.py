"""Says which weight of a transformers model each entry of a checkpoint is for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cuquant.checkpoints.files.stored import Entry
from cuquant.checkpoints.layouts import native
from cuquant.checkpoints.model import naming
from cuquant.nn import private
from cuquant.nn.layers import STACKS, Layer
from cuquant.nn.transformers.sources import ByExpert, Whole

GATE_UP, DOWN = STACKS
# An expert's linear layers: the stack that each goes in, and its place among that expert's rows.
PROJECTIONS = {
    **dict.fromkeys(["gate_proj", "w1"], (GATE_UP, 0)),
    **dict.fromkeys(["up_proj", "w3"], (GATE_UP, 1)),
    **dict.fromkeys(["down_proj", "w2"], (DOWN, 0)),
}


class Match(NamedTuple):
    sources: dict[str, Whole | ByExpert]  # by the model's name for a layer's weight
    others: list[tuple[Entry, str | None]]  # with the model's name, if it has a place for them


class Renamer:
    """The model's own rules for the names in its checkpoints."""

    def __init__(
        self, model: Any, tensors: Mapping[str, Any], key_mapping: Mapping[str, str] | None = None
    ) -> None:
        self._rename = private.checkpoint_renamer(model, tensors, key_mapping)
        self._tensors = tensors

    def __call__(self, name: str) -> tuple[str | None, bool]:
        """The name among `tensors`, and whether transformers also rearranges the tensor."""
        renamed, is_rearranged = self._rename(name)
        if renamed in self._tensors:
            return renamed, is_rearranged
        return name if name in self._tensors else None, False


def match(
    entries: Iterable[Entry],
    layers: Iterable[Layer],
    rename: Renamer,
    turned_stacks: Mapping[str, bool],
) -> Match:
    """`turned_stacks` is `Orientation`'s: the rearranging that need not unpack a weight."""
    owners = {weight: layer for layer in layers for weight in layer.shapes}
    found = Match({}, [])
    pieces: dict[str, dict[tuple[int, int], Entry]] = defaultdict(dict)
    for entry in entries:
        if (place := place_in_stack(entry.name, rename)) and _takes_pieces(owners.get(place[0])):
            pieces[place[0]][place[1]] = entry
            continue
        weight, is_rearranged = rename(entry.name)
        is_saved_by_us = entry.layout == native.LAYOUT and entry.name == weight
        if weight in owners and entry.name in turned_stacks:
            found.sources[weight] = Whole(entry, turned_stacks[entry.name])
        elif weight in owners and (is_saved_by_us or not is_rearranged):
            found.sources[weight] = Whole(entry, owners[weight].is_in_out)
        else:
            found.others.append((entry, weight))
    for weight, by_place in pieces.items():
        found.sources[weight] = _by_expert(weight, owners[weight], by_place)
    return found


def place_in_stack(name: str, rename: Renamer) -> tuple[str, tuple[int, int]] | None:
    """For one expert's linear layer: the stack, and the expert's number with the layer's place."""
    module, _, leaf = name.rpartition(".")
    expert = naming.EXPERT.fullmatch(module)
    if leaf != "weight" or not expert or expert["projection"] not in PROJECTIONS:
        return None
    stack, position = PROJECTIONS[expert["projection"]]
    weight, _ = rename(f"{expert['layer']}.{stack}")
    return (weight, (int(module.split(".")[-2]), position)) if weight else None


def _takes_pieces(layer: Layer | None) -> bool:
    return layer is not None and getattr(layer.module, "is_concatenated", True)


def _by_expert(weight: str, layer: Layer, pieces: dict[tuple[int, int], Entry]) -> ByExpert:
    sides = ("gate", "up") if weight.endswith(GATE_UP) else ("down",)
    count = layer.shapes[weight][0]
    for expert in range(count):
        for position, side in enumerate(sides):
            if (expert, position) not in pieces:
                raise ValueError(f"{layer.name}.{expert}.{side}_proj.weight is missing")
    if len(pieces) > count * len(sides):
        raise ValueError(f"the model has no place for {pieces[max(pieces)].name}")
    experts = [[Whole(pieces[e, position]) for position in range(len(sides))] for e in range(count)]
    return ByExpert(experts, layer.is_in_out)
