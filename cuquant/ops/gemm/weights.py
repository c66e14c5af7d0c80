"""What the GEMM ops share: how a weight becomes operands and one record again, and its checks."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from cuquant.core import checks
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, Array, Shape, Spec
from cuquant.core.formats import Scheme
from cuquant.core.op import Gradients, Op, Operand, Rule
from cuquant.core.options import Product
from cuquant.core.packed import Packed
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.decoding import check_parts

K_MULTIPLE = 32  # so that rows of codes start at multiples of 16 bytes
MAX_AXIS = 2**31 - 2**20  # kernels count rows, and the scales of a few rows, in 32 bits

X = Operand("x", (BFLOAT16, FLOAT16))


class PackedOperand(NamedTuple):
    """A `Packed` among an op's operands. Its scheme is the options' field of the same name."""

    name: str
    prefix: str = ""  # of the names of its scales and zero points
    may_be_plain: bool = False

    @property
    def parts(self) -> tuple[Operand, ...]:
        """Frameworks and exported programs see only arrays, so an `Op` lists these."""
        scales = Operand(
            f"{self.prefix}scales",
            (FLOAT32, UINT8, BFLOAT16, FLOAT16),
            optional=self.may_be_plain,
            small=True,
            scalar_only=True,
            alignment=1,
        )
        return (
            Operand(self.name, (UINT8, INT8, *X.dtypes * self.may_be_plain)),
            scales,
            scales._replace(name=f"{self.prefix}tensor_scale", dtypes=(FLOAT32,), optional=True),
            Operand(f"{self.prefix}zero_points", (UINT8,), optional=True, alignment=1),
        )


Operands = Sequence[Operand | PackedOperand]
WEIGHT = PackedOperand("weight")


def gemm_op(
    name: str,
    operands: Operands,
    results: Callable[..., tuple[Spec | None, ...]],
    reference: Callable[..., tuple[Any, ...]],
    plan: Callable[..., None],
    backward: Callable[..., Gradients],
    saved: Operands,
    variant: str = "",
) -> Op:
    """An `Op` whose functions get each weight as one `Packed`. `backward` reads `saved`."""
    reads = None if saved == operands else tuple([each.name for each in _flattened(saved)])
    return Op(
        name,
        _flattened(operands),
        lambda options, *specs: results(options, *_gathered(operands, options, specs)),
        lambda options, *arrays: reference(options, *_gathered(operands, options, arrays)),
        lambda to, options, *buffers: plan(to, options, *_gathered(operands, options, buffers)),
        gradient=Rule(
            lambda request, options, grad, *arrays: backward(
                request, options, grad, *_gathered(saved, options, arrays)
            ),
            reads,
        ),
        variant=variant,
    )


def _flattened(operands: Operands) -> tuple[Operand, ...]:
    nested = (each.parts if isinstance(each, PackedOperand) else [each] for each in operands)
    return tuple(part for parts in nested for part in parts)


def _gathered(operands: Operands, options: Any, flat: Sequence[Any]) -> list[Any]:
    """The inverse of `_flattened`, for values. Any further ones, such as results, follow."""
    values = iter(flat)
    gathered = [
        Packed(getattr(options, each.name), *islice(values, len(Packed._fields) - 1))
        if isinstance(each, PackedOperand)
        else next(values)
        for each in operands
    ]
    return [*gathered, *values]


def bias_operand(name: str) -> Operand:
    return Operand(name, optional=True, alignment=1)


def product_options(
    function: str, transpose: Any, dtype: Any, weight: Scheme | None, batch_invariant: Any = False
) -> Product:
    if transpose is False and dtype is None and batch_invariant is False:
        return Product(False, None, weight, False)
    return Product(
        checks.flag(function, "transpose", transpose),
        None if dtype is None else checks.value_dtype(function, dtype),
        weight,
        checks.flag(function, "batch_invariant", batch_invariant),
    )


def weight_parts(
    function: str, name: str, weight: Any, axis: int = -1
) -> tuple[Array, Array, Array, Array]:
    """A weight's arrays, as `Packed.parts`, after the checks that their shapes cannot answer.

    `axis` is the one that the weight must be quantized along.
    """
    if not isinstance(weight, QuantizedArray):
        raise TypeError(
            f"{function}: {name} must be a QuantizedArray, not {type(weight).__name__}; "
            "quantize makes one from values, and QuantizedArray wraps existing bytes"
        )
    shape = weight.shape
    if weight.axis != axis or weight.groups is not None or not shape or shape[axis] % K_MULTIPLE:
        with checks.blame(function):
            _refuse(name, weight, axis)
    return weight.data, weight.scales, weight.tensor_scale, weight.zero_points


def _refuse(name: str, weight: QuantizedArray, axis: int) -> None:
    if not weight.shape:
        raise ValueError(f"{name} must have rows, and is 0-d")
    if weight.axis != axis:
        raise ValueError(
            f"{name} must be quantized along its last axis, not along axis {weight.axis} of "
            f"{list(weight.shape)}; quantize it with axis=-1, or in linear and moe_linear "
            "pass its .mT and flip transpose="
        )
    if weight.groups is not None:
        raise ValueError(
            f"{name} must be quantized without groups; for a scale to each expert, quantize them "
            "one by one and join them with stack"
        )
    check_k(weight.shape[axis])


def check_k(k: int) -> None:
    if k % K_MULTIPLE:
        raise ValueError(f"K must be a multiple of {K_MULTIPLE}, not {k}")


def check_length(name: str, length: int) -> None:
    checks.length_at_most(name, length, MAX_AXIS)


def weight_shape(name: str, weight: Packed, axes: str) -> Shape:
    """Checks a weight's specs. Its values must have one axis for each letter of `axes`."""
    shape = weight.shape
    if len(shape) != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], not {list(shape)}")
    check_k(shape[-1])
    check_length("N", shape[-2])
    check_length("K", shape[-1])
    if weight.scheme:
        check_packed(weight, shape)
    else:
        check_length("the bytes of a row", shape[-1] * weight.data.dtype.itemsize)
    return shape


def check_packed(packed: Packed, shape: Shape) -> None:
    scheme, data, scales, tensor_scale, zero_points = packed
    check_parts(scheme, shape, data, scales, tensor_scale, None, zero_points)


def check_bias(name: str, bias: Spec | None, *shape: int) -> None:
    if bias is not None and bias.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, not {list(bias.shape)}")
