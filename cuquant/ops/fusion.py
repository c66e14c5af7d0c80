"""`quantize=` for any op: its first result goes through a quantizer.

On the GPU the op's planner is handed a `Quantization` in place of that result's buffer, and
decides for itself whether to fuse.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from cuquant.core.arrays import FLOAT32, HOST, Array, Shape, Spec
from cuquant.core.checks import blame, integer
from cuquant.core.compiling import is_compiling
from cuquant.core.formats import PART_NAMES, TARGET_FORMATS, Parts
from cuquant.core.op import Op, Operand
from cuquant.core.options import Recipe
from cuquant.cuda.elementwise.sinks import Quantization
from cuquant.cuda.runtime.params import Buffer
from cuquant.cuda.runtime.plan import Plan
from cuquant.interop import as_array, call, find_kind, kind_of
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.delayed import DelayedAlongAxis, DelayedScaling
from cuquant.quantized.quantizer import QUANTIZER_OPERANDS, Quantizer
from cuquant.reference import quantization as host

AnyQuantizer: TypeAlias = str | Quantizer | DelayedScaling
ChosenQuantizer: TypeAlias = Quantizer | DelayedScaling | DelayedAlongAxis

_PARTS = len(PART_NAMES)
_DEFAULTS = {name: Quantizer(name) for name in TARGET_FORMATS}
_PLAIN_TYPES = (str, int, float, bool)


def as_quantizer(
    function: str, format: AnyQuantizer | ChosenQuantizer, options: dict[str, Any] | None = None
) -> ChosenQuantizer:
    if not options and type(format) is str and format in _DEFAULTS:
        return _DEFAULTS[format]
    if options and isinstance(format, DelayedScaling) and list(options) == ["axis"]:
        return DelayedAlongAxis(format, integer(function, "axis", options["axis"]))
    if isinstance(format, Quantizer | DelayedScaling | DelayedAlongAxis):
        if options:
            raise TypeError(
                f"{function}: options go with a format's name, and {format!r} has its own; "
                f"got {', '.join(options)}"
            )
        return format
    options = options or {}
    is_plain = type(format) is str and all(type(x) in _PLAIN_TYPES for x in options.values())
    if is_plain and not is_compiling():
        return _cached_quantizer(function, format, **options)
    return _new_quantizer(function, format, **options)


def _new_quantizer(function: str, format: str, /, **options: Any) -> Quantizer:
    with blame(function):
        return Quantizer(format, **options)


_cached_quantizer = lru_cache(maxsize=256, typed=True)(_new_quantizer)


def check_storable(recipe: Recipe) -> None:
    if recipe.qmin < -128 or recipe.qmax > 127:
        raise ValueError(
            f"qmin and qmax must be within -128..127 to be stored, not {recipe.qmin} and "
            f"{recipe.qmax}; fake_quantize takes wider ranges"
        )


class Quantizing:
    """`op` with a quantizer on its first result, which has the first operand's dtype.

    `reshape` gives that result's shape from the options and the first operand's shape.
    """

    def __init__(self, op: Op, reshape: Callable[[Any, Shape], Shape] | None = None) -> None:
        self._plain = op
        self._reshape = reshape
        self._count = len(op.operands)
        operands = tuple(operand._replace(reusable=False) for operand in op.operands)
        operands += QUANTIZER_OPERANDS
        self.op = Op(
            op.name,
            operands,
            self._results,
            self._reference,
            self._plan,
            quantizes=True,
            variant=op.variant,
        )

    def __call__(
        self,
        options: Any,
        operands: tuple[Array, ...],
        quantizer: AnyQuantizer | ChosenQuantizer,
        out: QuantizedArray | None,
    ) -> tuple[Any, ...]:
        """The `QuantizedArray`, then the op's other results."""
        name = self.op.name
        chosen = as_quantizer(name, quantizer)
        x = operands[0]
        if (kind := find_kind(x)) is None:
            x = as_array(name, self.op.operands[0].name, x)
            kind, operands = kind_of(x), (x, *operands[1:])
        recipe, (shape, dtype) = chosen.recipe, kind.spec(x)
        if self._reshape is not None:
            shape = self._reshape(options, shape)
        outs = () if out is None else _parts_of_out(name, out, chosen, Spec(shape, dtype))
        results = call(self.op, (options, recipe), operands + chosen.operands_for(x), outs)
        if out is None:
            out = QuantizedArray.from_parts(results[:_PARTS], recipe.scheme, (shape, dtype))
        return (out, *results[_PARTS:])

    def _results(self, options: tuple[Any, Recipe], *specs: Any) -> tuple[Spec | None, ...]:
        own, recipe = options
        values, *others = self._plain.results(own, *specs[: self._count])
        assert values is not None
        check_storable(recipe)
        _, _, groups, _, _ = specs[self._count :]
        return (*recipe.scheme.parts(values.shape, groups, values.dtype), *others)

    def _reference(self, options: tuple[Any, Recipe], *arrays: Any) -> tuple[Any, ...]:
        own, recipe = options
        values, *others = self._plain.reference(own, *arrays[: self._count])
        assert values is not None
        return (host.quantize(recipe, values, *arrays[self._count :]), *others)

    def _plan(self, plan: Plan, options: tuple[Any, Recipe], *buffers: Any) -> None:
        own, recipe = options
        operands: Sequence[Buffer | None] = buffers[: self._count]
        first = self._count + len(QUANTIZER_OPERANDS)
        end = first + _PARTS
        values = self._plain.results(own, *[buffer and buffer.spec for buffer in operands])[0]
        assert values is not None
        scale, seed, groups, multiplier, history = buffers[self._count : first]
        parts = Parts(*buffers[first:end])
        target = Quantization(recipe, values, scale, seed, groups, multiplier, history, parts)
        self._plain.plan(plan, own, *operands, target, *buffers[end:])


def _parts_of_out(
    function: str, out: object, quantizer: ChosenQuantizer, spec: Spec
) -> tuple[Array, ...]:
    if not isinstance(out, QuantizedArray):
        raise TypeError(f"{function}: out must be a QuantizedArray, not {type(out).__name__}")
    scheme, rank = quantizer.recipe.scheme, max(len(spec.shape), 1)
    wanted = (scheme.format, scheme.block, scheme.axis % rank, *spec)
    if (out.format, out.block, out.axis % rank, out.shape, out.dtype) != wanted:
        with blame(function):
            Operand("x").check(spec)  # the likelier fault
        raise ValueError(
            f"{function}: out must be {scheme.format} of {spec} with block={scheme.block!r} and "
            f"axis={scheme.axis}, not {out!r}"
        )
    if out.shares_scale and out.scheme.widest_block == "tensor" and out.groups is None:
        return _parts_of_slice(function, out, quantizer)
    out.check_writable(function, "out")
    return out.parts


def _parts_of_slice(function: str, out: QuantizedArray, quantizer: Any) -> tuple[Array, ...]:
    """The values outside `out` need its per-tensor scale, so the call must be given that one."""
    name = "scales" if out.tensor_scale is None else "tensor_scale"
    shared, given = getattr(out, name), getattr(quantizer, "scale", None)
    kind = kind_of(shared)
    is_readable = isinstance(given, float) and not is_compiling() and kind.device(shared) == HOST
    is_kept = given is shared or (is_readable and FLOAT32.type(given) == kind.to_host(shared))
    if not (isinstance(quantizer, Quantizer) and is_kept):
        raise ValueError(
            f"{function}: out is a view that shares its per-tensor scale with other values, which "
            f"a new scale would change; pass scale=out.{name}, or give each row its own scale"
        )
    with kind.namespace(shared) as xp:  # the scale is an input now, so its copy goes elsewhere
        spare = xp.empty_like(shared)
    return tuple([spare if part is shared else part for part in out.parts])
