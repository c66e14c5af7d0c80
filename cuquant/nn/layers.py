"""Finds a model's linear layers, embeddings and experts by what they declare, and swaps them."""

import inspect
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from cuquant.checkpoints.model import naming
from cuquant.checkpoints.model.selection import EXCLUDED, Selection, matches
from cuquant.core.arrays import Shape
from cuquant.nn import private
from cuquant.nn.gates import find_gate
from cuquant.nn.modules import BatchedExperts, Embedding, Experts, Linear
from cuquant.nn.packed import PackedModule, packed_modules
from cuquant.ops.gemm.moe import MAX_EXPERTS
from cuquant.ops.gemm.weights import K_MULTIPLE
from cuquant.quantized.array import QuantizedArray

MATRIX, STACKS = ("weight",), ("gate_up_proj", "down_proj")
STACK_BIASES = tuple(f"{name}_bias" for name in STACKS)
WRAPPED = ("base_layer", "original_module")  # where PEFT's wrappers keep a model's own module
MAX_NAMED = 8  # layers in a warning, for each reason
TIED = "tied to another weight"
_NEVER_LAYERS = (torch.nn.Conv1d, torch.nn.ConvTranspose1d, torch.nn.LayerNorm)
_VALUE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Layer:
    """A module that multiplies by one matrix or by two stacks of experts, or looks up rows."""

    name: str
    module: torch.nn.Module
    weights: tuple[str, ...]  # the module's names for them
    is_in_out: bool  # whether it keeps them as [..., in, out]
    packed_type: Callable[..., PackedModule]
    gate: Mapping[str, Any] = field(default_factory=dict)  # moe's options, for experts
    obstacle: str | None = None  # why it cannot be packed
    aliases: Sequence[str] = ()  # its further names, if the model uses the module in several places
    tied: Sequence["Layer"] = ()  # the others that use an embedding's weight, such as the head

    @property
    def is_embedding(self) -> bool:
        return self.packed_type is Embedding

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the weights as the module keeps them, by their names in the model."""
        return {f"{self.name}.{w}": tuple(getattr(self.module, w).shape) for w in self.weights}

    def matrices(self) -> list[torch.Tensor]:
        """Views of the weights, as ``[..., out, in]``."""
        tensors = [getattr(self.module, name).detach() for name in self.weights]
        return [tensor.mT if self.is_in_out else tensor for tensor in tensors]

    def packed(self, weights: Sequence[QuantizedArray], **options: Any) -> PackedModule:
        """The module that does the same with `weights`, which stand for `matrices`."""
        module: PackedModule
        if self.is_embedding:
            module = Embedding(*weights)
            module.padding_idx = self.module.padding_idx
            module.multiplier = _multiplier(self.module)
        else:
            names = ["bias"] if self.weights == MATRIX else STACK_BIASES
            biases = [getattr(self.module, name, None) for name in names]
            module = self.packed_type(*weights, *biases, **self.gate, **options)
        module.value_dtype = getattr(self.module, self.weights[0]).dtype
        module.was_in_out = self.is_in_out
        return module.train(self.module.training)


def find_layers(model: torch.nn.Module) -> Iterator[Layer]:
    """Those that are not packed yet."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    layers = {
        name: replace(layer, obstacle=layer.obstacle or _obstacle(layer), aliases=aliases)
        for module, (name, *aliases) in names.items()
        if name and (layer := _as_layer(name, module))
    }
    owners = {weight: layer for layer in layers.values() for weight in layer.shapes}
    for weights in _tied_weights(model):
        users = [owners[weight] for weight in weights if weight in owners]
        users.sort(key=lambda user: not user.is_embedding)
        is_plain = len(users) == len(weights) and not any(u.obstacle or u.is_in_out for u in users)
        if is_plain and users[0].is_embedding:
            first, *others = users
            layers[first.name] = replace(first, tied=others)
            for other in others:
                del layers[other.name]
        else:
            layers |= {user.name: replace(user, obstacle=user.obstacle or TIED) for user in users}
    return iter(layers.values())


def as_patterns(patterns: Sequence[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def choose_layers(
    model: torch.nn.Module, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> list[Layer]:
    """The layers that `convert` would quantize, whether or not they have an obstacle."""
    selection = _selection(model, include, exclude)
    selection.check_patterns(type(model).__name__)
    chosen = []
    for layer in find_layers(model):
        if layer.is_embedding:
            chosen += [layer] * _is_named(layer, selection)
            continue
        reasons = [selection.reason_to_leave(_unwrapped(n), s) for n, s in layer.shapes.items()]
        if all(reasons) or _is_adapter(layer.name):
            continue
        if any(reasons):
            layer = replace(layer, obstacle="only one of its two weights is chosen")
        chosen.append(layer)
    return chosen


def _is_named(embedding: Layer, selection: Selection) -> bool:
    """Whether `include` names it or a layer tied to it, and `exclude` names none of them."""
    weights = [_unwrapped(f"{user.name}.weight") for user in (embedding, *embedding.tied)]
    any_embedding = naming.Role(naming.EMBEDDING, "embed")
    reasons = [selection.judge(name, naming.role(name) or any_embedding) for name in weights]
    return None in reasons and EXCLUDED not in reasons and not _is_adapter(embedding.name)


def unpackable_weights(
    model: torch.nn.Module, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> dict[str, str]:
    """The tensors that are chosen or included, and that belong to no `Layer`; and what they are."""
    selection = _selection(model, include, exclude)
    in_layers = {
        w for layer in find_layers(model) for user in (layer, *layer.tied) for w in user.shapes
    }
    packed = packed_modules(model)
    # A pattern that names some layer was not meant for the norms and biases that it also matches.
    layers = [*map(_unwrapped, in_layers), *(f"{_unwrapped(name)}.weight" for name in packed)]
    idle = [pattern for pattern in include if not any(matches(name, pattern) for name in layers)]
    found = {}
    for name, weight in model.named_parameters():
        owner = name.rpartition(".")[0]
        if name in in_layers or owner in packed or _is_adapter(name):
            continue
        module, own_name = model.get_submodule(owner), _unwrapped(name)
        is_chosen = not selection.reason_to_leave(own_name, tuple(weight.shape))
        if is_chosen and not isinstance(module, _NEVER_LAYERS):
            found[name] = f"{type(module).__name__} is no layer that cuquant knows"
        elif weight.ndim > 1 and _matches(own_name, idle) and not _matches(own_name, exclude):
            found[name] = f"{type(module).__name__} is no linear layer"
    return found


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def _selection(model: torch.nn.Module, include: Sequence[str], exclude: Sequence[str]) -> Selection:
    return Selection(set(map(_unwrapped, model.state_dict())), include, exclude)


def _unwrapped(name: str) -> str:
    """The name that a tensor has with no adapters, which is what tells its job."""
    return ".".join(piece for piece in name.split(".") if piece not in WRAPPED)


def _is_adapter(name: str) -> bool:
    """Those are there to be trained."""
    return ".lora_" in name or ".modules_to_save." in name


def replace_layer(
    model: torch.nn.Module, layer: Layer, packed: PackedModule, options: Mapping[str, Any]
) -> None:
    """Put `packed` wherever the model has the layer. `options` are for the layers tied to it."""
    if hook := private.device_hook(layer.module):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(packed, hook)
    for name in (layer.name, *layer.aliases):
        model.set_submodule(name, packed)
    for other in layer.tied:
        follower = other.packed(packed.weights, **options)
        follower.share_parts(packed)
        replace_layer(model, other, follower, options)
    if layer.tied:
        for part in list(model.modules()):
            if hasattr(part, "all_tied_weights_keys"):  # one of transformers' models
                private.redeclare_ties(part, partial(_ties_of_parts, part))


def _ties_of_parts(model: torch.nn.Module, target: str, source: str) -> dict[str, str]:
    """What stands for a tie between two weights, which may be packed by now."""
    (follower, _, leaf), (leader, _, _) = target.rpartition("."), source.rpartition(".")
    module = model.get_submodule(leader)
    if leaf != "weight" or not isinstance(module, PackedModule):
        return {target: source}
    return {f"{follower}.{name}": f"{leader}.{name}" for name in module.part_names("").values()}


def warn_of_unpacked(summary: str, reasons: Mapping[str, str]) -> None:
    """One warning, at the caller of the public function, for layers and why each is not packed."""
    if reasons:
        warnings.warn(f"{summary}: {described(reasons)}", stacklevel=3)


def described(reasons: Mapping[str, str]) -> str:
    """Names, gathered by their reasons."""
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    return "; ".join(f"{listed(names)} ({reason})" for reason, names in by_reason.items())


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(list(names)[:MAX_NAMED]) + more


def _as_layer(name: str, module: torch.nn.Module) -> Layer | None:
    if isinstance(module, PackedModule):
        return None
    if isinstance(module, torch.nn.Embedding):
        return Layer(name, module, MATRIX, False, Embedding, obstacle=_unlike_lookup(module))
    # Without transformers there is no Conv1D, and nothing need import it.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    for base in filter(None, (torch.nn.Linear, conv1d)):
        if isinstance(module, base):
            layer = Layer(name, module, MATRIX, base is conv1d, Linear)
            if type(module).forward is not base.forward and not _is_linear_by_hand(module):
                return replace(layer, obstacle=f"{type(module).__name__} has its own forward")
            return layer
    stacks = [each for each, weight in _own(module).items() if _is_stack(each, weight)]
    if set(stacks) == set(STACKS):
        return _as_experts(name, module)
    if stacks:
        return Layer(name, module, tuple(stacks), False, Experts, obstacle="not gated experts")
    return None


def _is_linear_by_hand(module: torch.nn.Module) -> bool:
    """Falcon's layers differ only in that they round before they add the bias."""
    kind = type(module)
    return kind.__module__.startswith("transformers.") and kind.__name__ == "FalconLinear"


def _multiplier(embedding: Any) -> float | None:
    """transformers' scaled embeddings, such as Gemma's, share this class name and attribute."""
    if not type(embedding).__name__.endswith("ScaledWordEmbedding"):
        return None
    return float(getattr(embedding, "scalar_embed_scale", embedding.embed_scale))


def _unlike_lookup(embedding: torch.nn.Embedding) -> str | None:
    kind = type(embedding)
    is_scaled = kind.__module__.startswith("transformers.") and _multiplier(embedding) is not None
    if kind.forward is not torch.nn.Embedding.forward and not is_scaled:
        return f"{kind.__name__} has its own forward"
    return "it has a max_norm" if embedding.max_norm is not None else None


def _own(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(recurse=False))


def _is_stack(name: str, weight: torch.Tensor) -> bool:
    return name.endswith("_proj") and weight.ndim == 3


def _as_experts(name: str, module: torch.nn.Module) -> Layer:
    (_, width, both_halves), (_, hidden, outputs) = (getattr(module, w).shape for w in STACKS)
    is_in_out = (width, both_halves) == (outputs, 2 * hidden)
    is_routed = private.is_routed_experts(module)
    layer = Layer(name, module, STACKS, is_in_out, Experts if is_routed else BatchedExperts)
    takes_only_x = len(inspect.signature(module.forward).parameters) == 1
    if not (is_routed or (takes_only_x and hasattr(module, "act_fn"))):
        return replace(layer, obstacle="experts of an unknown kind")
    if _unwrapped(name) != name:
        return replace(layer, obstacle="experts with an adapter")
    known = {*STACKS, *(STACK_BIASES if is_routed else ())}
    if set(module.state_dict()) - known or getattr(module, "has_post_expert_norm", False):
        return replace(layer, obstacle="experts with more than two GEMMs")
    if (gate := find_gate(module)) is None:
        return replace(layer, obstacle="an activation that moe lacks")
    return replace(layer, gate=gate)


def _tied_weights(model: torch.nn.Module) -> list[list[str]]:
    """The names of each weight that has several. While loading, ties are only declared."""
    identities = {
        f"{name}.{leaf}".lstrip("."): id(weight)
        for name, module in model.named_modules()
        for leaf, weight in module.named_parameters(recurse=False)
    }
    for target, source in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        if target in identities and source in identities:
            identities[target] = identities[source]
    names = defaultdict(list)
    for name, identity in identities.items():
        names[identity].append(name)
    return [each for each in names.values() if len(each) > 1]


def _obstacle(layer: Layer) -> str | None:
    if any(name not in _own(layer.module) for name in layer.weights):
        return "its weight is computed"
    if getattr(private.device_hook(layer.module), "offload", False):
        return "offloaded"
    for matrix in layer.matrices():
        if matrix.dtype not in _VALUE_DTYPES:
            return f"its weight is {matrix.dtype}"
        if matrix.shape[-1] % K_MULTIPLE:
            return f"{matrix.shape[-1]} inputs, not a multiple of {K_MULTIPLE}"
        if matrix.ndim == 3 and len(matrix) > MAX_EXPERTS:
            return f"more than {MAX_EXPERTS} experts"
    return None
