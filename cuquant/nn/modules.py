"""`Linear`, `Embedding` and `Experts`: cuquant's calls with their weights, as modules."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from cuquant.core.arrays import Array
from cuquant.core.checks import blame
from cuquant.core.compiling import is_compiling
from cuquant.core.formats import Scheme
from cuquant.core.options import Product
from cuquant.interop import call
from cuquant.interop.torch.arrays import numpy_dtype
from cuquant.nn import adapters, private, sharding
from cuquant.nn.decoded import decode, refuse_change, stand_in
from cuquant.nn.low_rank import Stack, Update, updated_moe
from cuquant.nn.packed import PackedModule, narrowed, on_meta
from cuquant.ops.embedding import embedding
from cuquant.ops.gemm.linear import LINEAR, linear
from cuquant.ops.gemm.moe import moe
from cuquant.ops.gemm.weights import weight_parts
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.quantizer import Quantizer

GATE_UP, DOWN = "gate_up_", "down_"  # the prefixes of the two weights' parameters
Updates = Mapping[str, Sequence[Update]]  # by the name of a 16-bit module's weight


class _Trainable(PackedModule):
    """A packed module that PEFT and FSDP2 can work on."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Both walk a model's modules before they change it, whenever they were imported."""
        if not is_compiling():
            if "peft" in sys.modules:
                adapters.join_peft()
            if private.FSDP in sys.modules:
                sharding.join_fsdp()
        return super().named_modules(*args, **kwargs)

    def _values(self, weight: QuantizedArray) -> torch.Tensor:
        return (decode if is_compiling() else stand_in)(weight, self.value_dtype)


class _PackedMatrix(_Trainable):
    """A module with one packed weight, which stands for a `weight` of values."""

    @property
    def quantized(self) -> QuantizedArray:
        """The weight, whose parts are this module's parameters."""
        return self._packed("")

    @property
    def weight(self) -> torch.Tensor:
        """The weight's values, read-only, and decoded each time that they are used."""
        return self._values(self.quantized)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_change()
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Nothing: a packed weight is never random."""


class Linear(_PackedMatrix, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight stays packed and frozen. Gradients reach input and bias.

    Casts such as ``.half()`` change only the bias. A float32 input is narrowed to bfloat16, and its
    result widened again.

    Parameters
    ----------
    weight : QuantizedArray ``[out_features, in_features]``
        As `cuquant.linear` takes it, with parts of any kind. Tensors are not copied.
    bias : array ``[out_features]``, optional
    quantize_inputs : str or Quantizer, optional
        A format that inputs may be quantized to. Up to 64 tokens stay in 16 bits, unless
        `batch_invariant`.
    batch_invariant : bool
        Give a token the same bits whatever the other tokens.
    """

    def __init__(
        self,
        weight: QuantizedArray,
        bias: Array | None = None,
        *,
        quantize_inputs: str | Quantizer | None = None,
        batch_invariant: bool = False,
    ) -> None:
        weight_parts("Linear", "weight", weight)
        options = {"quantize_inputs": quantize_inputs, "batch_invariant": batch_invariant}
        super().__init__(weight, options)
        self._register_weight("", weight)
        self._register_bias("bias", bias)
        with blame("Linear"):  # a call on no memory makes every check
            x = _meta_token(weight)
            linear(x, self.quantized.map(on_meta), on_meta(self.bias), **self.options)
        self.out_features, self.in_features = weight.shape

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, widens = narrowed(input)
        own = self._parameters
        if self.options or is_compiling():
            y = linear(x, self._packed(""), own["bias"], **self.options_for(x))
        else:  # the same call, less the host time of a QuantizedArray and of checks already made
            parts = own["codes"], own["scales"], own["tensor_scale"], own["zero_points"]
            _, scheme, _, _ = self._layouts[""]
            (y,) = call(LINEAR, _plain_product(scheme), (x, *parts, own["bias"]))
        return y.float() if widens else y

    def extra_repr(self) -> str:
        return f"{self._describe('')}, bias={self.bias is not None}{self._describe_options()}"


class Embedding(_PackedMatrix, torch.nn.Embedding):
    """A `torch.nn.Embedding` whose table stays packed and frozen. A cast sets its result's dtype.

    Parameters
    ----------
    weight : QuantizedArray ``[num_embeddings, embedding_dim]``
        As `cuquant.embedding` takes it, with parts of any kind. Tensors are not copied.
    """

    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False
    multiplier: float | None = None  # of its results, where it replaces one such as Gemma's

    def __init__(self, weight: QuantizedArray) -> None:
        if not isinstance(weight, QuantizedArray):
            kind = type(weight).__name__
            raise TypeError(f"Embedding: weight must be a QuantizedArray, not {kind}")
        if weight.ndim != 2 or weight.axis != -1 or weight.groups is not None:
            raise ValueError(
                "Embedding: weight must be a matrix that is quantized along its last axis, without "
                f"groups, not {weight!r}"
            )
        super().__init__(weight, {})
        self._register_weight("", weight)
        self.num_embeddings, self.embedding_dim = weight.shape

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = embedding(input, self.quantized, dtype=numpy_dtype(self.value_dtype))
        return rows if self.multiplier is None else rows * _rounded(self.multiplier, rows.dtype)

    def extra_repr(self) -> str:
        return self._describe("")


class Experts(_Trainable):
    """A layer of gated experts with packed, frozen weights. It treats dtypes as `Linear` does.

    Parameters
    ----------
    gate_up : QuantizedArray ``[E, 2H, K]``
    down : QuantizedArray ``[E, K, H]``
    gate_up_bias : array ``[E, 2H]``, optional
    down_bias : array ``[E, K]``, optional
    **options
        The keywords of `cuquant.moe`, but `out`. `quantize_inputs` is a permission, as in `Linear`.
    """

    def __init__(
        self,
        gate_up: QuantizedArray,
        down: QuantizedArray,
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        **options: Any,
    ) -> None:
        weight_parts("Experts", "gate_up", gate_up)
        weight_parts("Experts", "down", down)
        super().__init__(gate_up, options)
        self._register_weight(GATE_UP, gate_up)
        self._register_weight(DOWN, down)
        self._register_bias("gate_up_proj_bias", gate_up_bias)  # as checkpoints name them
        self._register_bias("down_proj_bias", down_bias)
        with blame("Experts"):
            x = _meta_token(gate_up)
            routing = x.new_empty((1, 1), dtype=torch.int64), x.new_empty((1, 1))
            weights = self.gate_up.map(on_meta), self.down.map(on_meta)
            moe(x, *routing, *weights, *map(on_meta, self._biases), out=None, **self.options)
        self.num_experts = len(gate_up)

    @property
    def gate_up(self) -> QuantizedArray:
        return self._packed(GATE_UP)

    @property
    def down(self) -> QuantizedArray:
        return self._packed(DOWN)

    @property
    def gate_up_proj(self) -> torch.Tensor:
        """The values of `gate_up`, read-only, as the module that this replaced kept them."""
        return self._values(self.gate_up.mT if self.was_in_out else self.gate_up)

    @property
    def down_proj(self) -> torch.Tensor:
        """The same for `down`."""
        return self._values(self.down.mT if self.was_in_out else self.down)

    @property
    def is_transposed(self) -> bool:
        """What that module declared of their orientation. PEFT shapes its factors by this."""
        return self.was_in_out

    @property
    def _biases(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return self.gate_up_proj_bias, self.down_proj_bias

    def forward(
        self,
        x: torch.Tensor,
        indices: torch.Tensor,
        routing_weights: torch.Tensor,
        *,
        updates: Updates | None = None,
    ) -> torch.Tensor:
        """``[T, K]`` from `x` ``[T, K]``, and `indices` and `routing_weights` ``[T, topk]``.

        `updates` come from the adapters that wrap this module.
        """
        x, widens = narrowed(x)
        weights, options = (self.gate_up, self.down), self.options_for(x)
        if updates:
            own = [updates.get(name, ()) for name in self.weight_names.values()]
            gate_up, down = map(Stack, weights, self._biases, own)
            y = updated_moe(x, indices, routing_weights, gate_up, down, **options)
        else:
            y = moe(x, indices, routing_weights, *weights, *self._biases, **options)
        return y.float() if widens else y

    def _is_saved_in_out(self) -> bool:
        """Files have gpt-oss's experts, the ones with biases, as [E, out, in] once packed."""
        return self.was_in_out and self._biases[1] is None

    def _load_from_state_dict(self, state_dict: dict[str, Any], path: str, *args: Any) -> None:
        adapters.check_unused_keys(key for key in state_dict if key.startswith(path))
        super()._load_from_state_dict(state_dict, path, *args)

    def extra_repr(self) -> str:
        weights = f"gate_up={self._describe(GATE_UP)}, down={self._describe(DOWN)}"
        return weights + self._describe_options()


class BatchedExperts(Experts):
    """Llama 4's call: every token for each expert in turn, times a routing weight that may be 0."""

    is_transposed = False

    def forward(  # type: ignore[override]
        self, x: torch.Tensor, *, updates: Updates | None = None
    ) -> torch.Tensor:
        experts = torch.arange(len(x), device=x.device) // (len(x) // self.num_experts)
        # With no biases a row of zeros gives zeros, so its expert's weights need not be read.
        indices = experts.where(x.any(dim=-1), -1)[:, None]
        return super().forward(x, indices, x.new_ones(indices.shape), updates=updates)


@cache
def _plain_product(scheme: tuple[Any, ...]) -> Product:
    return Product(False, None, Scheme(*scheme))


def _rounded(value: float, dtype: torch.dtype) -> torch.Tensor:
    """On the host, from where a kernel takes it by value."""
    return torch.tensor(value, dtype=dtype, device="cpu")


def _meta_token(weight: QuantizedArray) -> torch.Tensor:
    return torch.empty((1, weight.shape[-1]), dtype=torch.bfloat16, device="meta")
