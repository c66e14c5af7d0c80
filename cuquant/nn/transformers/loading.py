"""Gives transformers a model's packed modules, and a state dict that is read as it is taken.

transformers then plans devices by the packed sizes, and places, offloads and ties as it always
does. It never sees a checkpoint's own layout.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert.conversion import account_for
from cuquant.checkpoints.files.stored import Entry
from cuquant.core.arrays import Shape
from cuquant.nn import private
from cuquant.nn.layers import TIED, Layer, choose_layers, find_layers, replace_layer
from cuquant.nn.modules import Linear
from cuquant.nn.packed import PackedModule
from cuquant.nn.packing import Quantize, fused_layers
from cuquant.nn.reordered import ReorderedLinear
from cuquant.nn.transformers.matching import Renamer, match
from cuquant.nn.transformers.plugin import PackedConfig
from cuquant.nn.transformers.sources import META, ByExpert, CannotPack, Whole, fused_quantizer
from cuquant.nn.transformers.training import task_head_shapes
from cuquant.quantized.quantizer import Quantizer


class Packing(NamedTuple):
    """How to hold a model's weights packed."""

    quantizer: Quantizer | None  # for the layers that the checkpoint leaves in 16 bits
    options: dict[str, Any]  # of each packed module
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()


class Lazy:
    """transformers reads a safetensors slice with ``[...]``, when it is ready to place it."""

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        self._read = read

    def __getitem__(self, everything: Any) -> torch.Tensor:
        return self._read()


class Loader:
    """With no `packing`, every weight is decoded. `dtype` is the model's.

    If it `may_resize`, the tensors of a task head of another size are withheld.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        packing: Packing | None,
        dtype: torch.dtype,
        key_mapping: dict[str, str] | None,
        may_resize: bool,
    ) -> None:
        dropped = account_for(checkpoint)
        kept = [entry for name, entry in checkpoint.entries.items() if name not in dropped]
        self._entries = list(map(checkpoint.orientation.as_in_model, kept))
        self._turned_stacks = checkpoint.orientation.turned_stacks()
        self._unpacks = packing is None
        self._quantizer, self._options, *self._patterns = packing or Packing(None, {})
        self._to_quantize: dict[str, Whole] = {}  # by linear layer
        self._fused_quantizers: dict[str, Quantize | None] = {}
        self._part_dtypes: dict[str, torch.dtype] = {}
        self._modules: list[PackedModule] = []
        self._dtype, self._key_mapping = dtype, key_mapping
        self._may_resize = may_resize
        self._resizable: dict[str, Shape] = {}
        self.resized: set[str] = set()
        self._device_map: Any = None
        self._waiting: dict[str, torch.Tensor] = {}  # the other parts of the last weight read
        self.state_dict: dict[str, Lazy] = {}  # filled once transformers has built the model
        self.unpacked: dict[str, str] = {}  # why, by layer
        self._shapes: dict[str, torch.Size] = {}  # that the model needs

    def quantization_config(self) -> PackedConfig:
        return PackedConfig(
            on_model=lambda model: self._prepare(model),
            on_device_map=lambda device_map: setattr(self, "_device_map", device_map),
        )

    def finish(self, model: Any) -> set[tuple[str, torch.Size, torch.Size]]:
        """The tensors whose loaded and needed shapes differ, which transformers 5.17 misses."""
        for module in self._modules:
            del module.has_records
        # transformers widens what a model keeps in float32, and "scale" also matches our "scales".
        for name, part in model.named_parameters():
            if part.dtype != self._part_dtypes.get(name, part.dtype):
                part.requires_grad_(False).data = part.data.to(self._part_dtypes[name])
        return {
            (name, tensor.shape, self._shapes[name])
            for name, tensor in _tensors(model)
            if tensor.shape != self._shapes.get(name, tensor.shape)
        }

    def _prepare(self, model: Any) -> None:
        self._resizable = task_head_shapes(model) if self._may_resize else {}
        layers = list(find_layers(model))
        wanted = choose_layers(model, *self._patterns) if self._quantizer else []
        # Tied layers wait until transformers has seen whether the checkpoint really ties them.
        chosen = {layer.name for layer in wanted if not layer.tied}
        may_quantize = {layer.name for layer in wanted}
        rename = Renamer(model, model.state_dict(), self._key_mapping)
        sources, others = match(self._entries, layers, rename, self._turned_stacks)
        layer_weights = {weight for layer in layers for weight in layer.shapes}
        followers = {f"{other.name}.weight" for layer in layers for other in layer.tied}
        stored_followers = followers & {weight for _, weight in others}
        for entry, weight in others:
            if weight is None and _is_idle_bias(entry):
                continue
            self._add_values(weight or entry.name, Whole(entry))
            if weight and entry.layout:
                entry.load()  # so that a refusal comes before anything is loaded
                reason = "rearranged as it loads" if weight in layer_weights else "no linear layer"
                reason = TIED if weight in followers else reason
                self.unpacked[weight.removesuffix(".weight")] = reason
        for layer in layers:
            own = {weight: sources[weight] for weight in layer.shapes if weight in sources}
            is_wanted = layer.name in chosen or any(source.is_packed for source in own.values())
            is_wanted = is_wanted and not self._unpacks
            try:
                if is_wanted and any(
                    f"{each.name}.weight" in stored_followers for each in layer.tied
                ):
                    raise CannotPack(TIED)
                if is_wanted and len(own) == len(layer.weights):
                    self._add_packed(model, layer, own, layer.name in may_quantize)
                    continue
                if is_wanted and own:
                    raise CannotPack("rearranged as it loads")
            except CannotPack as reason:
                self.unpacked[layer.name] = str(reason)
            for weight, source in own.items():
                self._add_values(weight, source)
        self._shapes = {name: tensor.shape for name, tensor in _tensors(model)}

    def _add_values(self, weight: str, source: Whole | ByExpert) -> None:
        stored = source.entry.shape if isinstance(source, Whole) else None
        if self._resizable.get(weight, stored) != stored:
            self.resized.add(weight)
            return
        key = source.entry.name if isinstance(source, Whole) else weight
        self.state_dict[key] = Lazy(lambda: source.values(self._dtype, self._device(weight)))

    def _add_packed(
        self, model: Any, layer: Layer, sources: dict[str, Whole | ByExpert], may_quantize: bool
    ) -> None:
        if layer.obstacle:
            raise CannotPack(layer.obstacle)
        quantizer = self._quantizer if may_quantize else None
        found = [source.packed(quantizer, META) for source in sources.values()]
        if layer.packed_type is Linear and found[0].columns is not None:
            layer = replace(layer, packed_type=partial(ReorderedLinear, columns=found[0].columns))
            outlines = [found[0].weight]
        else:
            outlines = [each.in_order() for each in found]
        for weight, outline, matrix in zip(sources, outlines, layer.matrices(), strict=True):
            if outline.shape != matrix.shape:
                raise ValueError(
                    f"{weight} is {list(outline.shape)}, and the model needs {list(matrix.shape)}"
                )
        module = layer.packed(outlines, **self._options)
        reads = {
            f"{layer.name}.{name}": partial(self._read_part, layer.name, module, prefix, source)
            for prefix, source in zip(module.prefixes, sources.values(), strict=True)
            for name in module.part_names(prefix).values()
        }
        for pattern in private.float32_patterns(model, self._dtype):
            if any(re.search(pattern.replace("*", ".*"), weight) for weight in sources):
                raise CannotPack("the model keeps it in float32")
        self._part_dtypes |= {
            key: module.get_parameter(key.rpartition(".")[2]).dtype for key in reads
        }
        self.state_dict |= {key: Lazy(partial(read, key)) for key, read in reads.items()}
        if isinstance(first := next(iter(sources.values())), Whole) and not first.is_packed:
            self._to_quantize[layer.name] = first
        module.has_records = False  # transformers takes each key for a parameter that it must fill
        self._modules.append(module)
        replace_layer(model, layer, module, self._options)

    def _read_part(
        self, layer: str, module: PackedModule, prefix: str, source: Whole | ByExpert, key: str
    ) -> torch.Tensor:
        if key not in self._waiting:
            device = self._device(key)
            if isinstance(source, Whole):
                weight = source.packed(
                    self._quantizer, device, self._fused_quantizer(layer, device)
                )
            else:
                weight = source.packed(self._quantizer, device)
            for part, name in module.part_names(prefix).items():
                # New scales of several experts may turn out equal, and be joined into one.
                shape = getattr(module, name).shape
                self._waiting[f"{layer}.{name}"] = weight.part(part).expand(shape).contiguous()
        return self._waiting.pop(key)

    def _fused_quantizer(self, layer: str, device: torch.device) -> Quantize | None:
        fused = fused_layers(layer, self._to_quantize)
        if layer in fused and layer not in self._fused_quantizers:
            sources = [self._to_quantize[each] for each in fused]
            shared = fused_quantizer(self._quantizer, sources, device)
            self._fused_quantizers |= dict.fromkeys(fused, shared)
        return self._fused_quantizers.get(layer)

    def _device(self, key: str) -> torch.device:
        places = self._device_map or {}
        while key and key not in places:
            key = key.rpartition(".")[0]
        place = places.get(key, "cpu")
        return torch.device("cpu" if place == "disk" else place)


def _is_idle_bias(entry: Entry) -> bool:
    """AutoGPTQ gives each layer a bias, of zeros where the model has none."""
    return entry.name.endswith(".bias") and not entry.layout and not np.any(entry.load())


def _tensors(model: Any) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
