"""A decoder as cuquant's calls. Each class reads one of transformers' modules, or refuses it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuquant.nn import private
from cuquant.nn.fused.cache import Storage
from cuquant.nn.fused.coverage import Architecture, NotFused, architecture_of, stock_name
from cuquant.nn.fused.projections import Projection, Updates
from cuquant.nn.fused.rotary import Rotary, Tables
from cuquant.nn.gates import find_mlp_gate
from cuquant.nn.modules import Experts, Linear
from cuquant.nn.reordered import ReorderedLinear
from cuquant.ops.attention.append import append_kv
from cuquant.ops.attention.attend import attention
from cuquant.ops.norms import rms_norm
from cuquant.ops.route import route

Block = Callable[[Tensor], Tensor]


class Reading(NamedTuple):
    """What every block of one decoder is read with."""

    architecture: Architecture
    config: Any
    updates: Updates


class Context(NamedTuple):
    """What one call gives every attention layer."""

    storage: Storage
    positions: Tensor  # [B, T], negative for padding
    tables: Tables


def _children(module: torch.nn.Module, known: Collection[str]) -> dict[str, Any]:
    """Dropout does nothing outside training."""
    found = {n: m for n, m in module.named_children() if not isinstance(m, torch.nn.Dropout)}
    if not stock_name(module) or not found.keys() <= set(known):
        raise NotFused(f"the fast path does not know {type(module).__name__} with {list(found)}")
    return found


def projection(updates: Updates, *modules: torch.nn.Module) -> Projection:
    for module in modules:
        if type(module) not in (Linear, ReorderedLinear, torch.nn.Linear):
            raise NotFused(f"a {type(module).__name__} stands in for a linear layer")
    return Projection(modules, updates)


class Norm:
    def __init__(self, module: Any, reading: Reading) -> None:
        if not stock_name(module).endswith("RMSNorm"):
            raise NotFused(f"a {type(module).__name__} stands in for an RMS norm")
        self.weight, self._offset = module.weight.detach(), reading.architecture.weight_offset
        self.eps = module.eps if hasattr(module, "eps") else module.variance_epsilon

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return rms_norm(x, self.weight, eps=self.eps, weight_offset=self._offset, residual=residual)

    def gain(self, updates: Updates) -> Tensor:
        """The weight with its offset, for `append_kv`."""
        if not self._offset:
            return self.weight
        gain = torch.empty_like(self.weight, dtype=torch.float32)
        updates.append(
            partial(torch.add, self.weight, torch.full_like(gain, self._offset), out=gain)
        )
        return gain


class Attention:
    def __init__(self, module: Any, index: int, layer_type: str | None, reading: Reading) -> None:
        inputs = ("qkv_proj",) if hasattr(module, "qkv_proj") else ("q_proj", "k_proj", "v_proj")
        parts = _children(module, (*inputs, "o_proj", "q_norm", "k_norm"))
        architecture, config, updates = reading
        self._qkv = projection(updates, *(parts[name] for name in inputs))
        self._out = projection(updates, parts["o_proj"])
        self._index, self._layer_type = index, layer_type
        kv_heads = config.num_key_value_heads
        self._heads = config.num_attention_heads, kv_heads, kv_heads
        self.cache_shape = kv_heads, module.head_dim
        width = sum(parts[name].out_features for name in inputs)
        if width != sum(self._heads) * module.head_dim:
            raise NotFused(f"layer {index} has other heads than its config says")

        self._norms: dict[str, Any] = {}
        for name in parts.keys() & {"q_norm", "k_norm"}:
            norm = Norm(parts[name], reading)
            if self._norms.setdefault("eps", norm.eps) != norm.eps:
                raise NotFused(f"q and k of layer {index} are normalized with different eps")
            self._norms[name] = norm.gain(updates)
        self.window = _window(reading, index)
        self._scoring = {"window": self.window, "scale": module.scaling}
        if hasattr(module, "sinks"):
            self._scoring["sinks"] = module.sinks.detach()
        # torch's scaled_dot_product_attention has no soft cap, so transformers goes without there.
        if architecture.caps_scores and private.attention_implementation(config) != "sdpa":
            self._scoring["softcap"] = module.attn_logit_softcapping

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        storage, positions, tables = context
        caches, (cos, sin) = storage.layers[self._index], tables[self._layer_type]
        q, k, v = self._qkv(x).unflatten(-1, (sum(self._heads), -1)).split(self._heads, 2)
        rotation = {"cos": cos, "sin": sin, "hadamard": storage.format is not None}
        q = append_kv(q, k, v, caches[0], caches[1], positions, **rotation, **self._norms)
        return self._out(attention(q, caches[0], caches[1], positions, **self._scoring).flatten(2))


def _window(reading: Reading, layer: int) -> int | None:
    windows, config = reading.architecture.windows, reading.config
    is_listed = windows == "listed" and config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if windows == "all" or is_listed else None


class Mlp:
    def __init__(self, module: Any, reading: Reading) -> None:
        inputs = ("gate_up_proj",) if hasattr(module, "gate_up_proj") else ("gate_proj", "up_proj")
        activation = "activation_fn" if hasattr(module, "activation_fn") else "act_fn"
        parts = _children(module, (*inputs, "down_proj", activation))
        if (gate := find_mlp_gate(getattr(module, activation))) is None:
            raise NotFused(f"linear has no activation like {getattr(module, activation)}")
        self._gate = gate
        self._gate_up = projection(reading.updates, *(parts[name] for name in inputs))
        self._down = projection(reading.updates, parts["down_proj"])

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(x, **self._gate))


class Moe:
    def __init__(self, module: Any, reading: Reading) -> None:
        parts = _children(module, ("gate", "router", "experts"))
        self.router: Any = parts.get("router", parts.get("gate"))
        self.experts = parts["experts"]
        if type(self.experts) is not Experts:
            raise NotFused("its experts are not packed")
        if "batch_invariant" in self.experts.options:
            raise NotFused("batch_invariant is set, and attention's order follows the batch")
        if not stock_name(self.router).endswith("TopKRouter"):
            raise NotFused(f"a {type(self.router).__name__} stands in for a router")
        self._logits = Projection([self.router], reading.updates)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        normalize = getattr(self.router, "norm_topk_prob", True)
        return route(self._logits(x).flatten(0, 1), self.router.top_k, normalize=normalize)

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts.forward(x.flatten(0, 1), *self.route(x)).view(x.shape)


class Layer:
    """Takes and gives the residual stream as two terms, which the next norm adds."""

    _TWO_NORMS = ("input_layernorm", None, "post_attention_layernorm", None)
    _FOUR_NORMS = (
        *("input_layernorm", "post_attention_layernorm"),
        *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )

    def __init__(self, module: Any, index: int, layer_type: str | None, reading: Reading) -> None:
        names = self._FOUR_NORMS if hasattr(module, self._FOUR_NORMS[2]) else self._TWO_NORMS
        parts = _children(module, ("self_attn", "mlp", *filter(None, names)))
        self._norms: list[Any] = [name and Norm(parts[name], reading) for name in names]
        self.attention = Attention(parts["self_attn"], index, layer_type, reading)
        self.mlp = (Moe if hasattr(module.mlp, "experts") else Mlp)(module.mlp, reading)

    def __call__(
        self, update: Tensor, residual: Tensor | None, attend: Block, mlp: Block
    ) -> tuple[Tensor, Tensor]:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        if residual is None:
            x, residual = before_attention(update), update
        else:
            x, residual = before_attention(update, residual)
        update = after_attention(attend(x)) if after_attention else attend(x)
        x, total = before_mlp(update, residual)
        return after_mlp(mlp(x)) if after_mlp else mlp(x), total


class Decoder:
    """A model without its head. It keeps no reference to `module`, which owns it."""

    def __init__(self, module: Any) -> None:
        self.architecture, self.config = architecture_of(module), module.config
        parts = _children(module, ("embed_tokens", "layers", "norm", "rotary_emb"))
        devices = {each.device for each in module.parameters()}
        if len(devices) > 1 or module.device.type not in ("cpu", "cuda"):
            raise NotFused(f"its weights are on {', '.join(sorted(map(str, devices)))}")
        if not 0 < len(module.layers) == self.config.num_hidden_layers:
            raise NotFused("it has other layers than its config says")
        self.device, self.dtype, self._updates = module.device, module.dtype, Updates()
        reading = Reading(self.architecture, self.config, self._updates)
        self.embed, self.norm = parts["embed_tokens"], Norm(parts["norm"], reading)
        self.rotary = Rotary(parts["rotary_emb"], self.config, self.device)
        self.layers = [
            Layer(layer, index, self.rotary.layer_type(index), reading)
            for index, layer in enumerate(module.layers)
        ]
        windows = [layer.attention.window for layer in self.layers]
        self.shortest_window = min(filter(None, windows), default=None)
        self.update()

    def update(self) -> None:
        """Follow any parameter that was changed in place."""
        for update in self._updates:
            update()

    def storage(
        self, batch: int, capacity: int, format: str | None, is_kept: bool = True
    ) -> Storage:
        """Unless it `is_kept` for another call, all layers take turns with one layer's room."""
        shape = (batch, capacity, *self.layers[0].attention.cache_shape)
        return Storage(len(self.layers), shape, self.dtype, self.device, format, is_kept)

    def __call__(self, embedded: Tensor, context: Context) -> Tensor:
        update, residual = embedded, None
        for layer in self.layers:
            update, residual = layer(update, residual, partial(layer.attention, context), layer.mlp)
        return self.norm(update, residual)[0]


class Head:
    """From the decoder's result to logits."""

    def __init__(self, model: Any) -> None:
        self._logits = projection([], model.get_output_embeddings())
        self._cap = getattr(model.config, "final_logit_softcapping", None)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._logits(hidden)
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap
