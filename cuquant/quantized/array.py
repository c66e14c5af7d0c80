"""`QuantizedArray`: codes and scales, with what is needed to read them."""

import sys
from collections.abc import Callable, Iterable, Sequence
from math import prod
from threading import Lock
from typing import Any

import ml_dtypes
import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, UINT8, Array, DType, Shape, Spec, device_name
from cuquant.core.compiling import is_compiling
from cuquant.core.formats import (
    FORMATS,
    PART_NAMES,
    Block,
    Parts,
    Scheme,
    checked_block,
    find_format,
)
from cuquant.core.options import Decoding
from cuquant.interop import as_array, call_one, find_kind, host_copy, kind_of, spec_of, to_host
from cuquant.interop.kind import TRACED
from cuquant.quantized import slicing
from cuquant.quantized.decoding import DEQUANTIZE, check_parts
from cuquant.quantized.operators import Operators
from cuquant.quantized.quantizer import as_counts
from cuquant.reference import elements, k_quants

_NAME = "QuantizedArray"
_HIGHEST_CODE = 15
_JAX_LOCK = Lock()
_is_jax_pytree = False


def is_gpt_oss_blocks(data: Shape, scales: Shape) -> bool:
    """Whether 4-bit data has gpt-oss's shape, ``[..., K/32, 16]``, in place of ``[..., K/2]``."""
    return len(data) >= 2 and scales == data[:-1]


class QuantizedArray(Operators):
    """An array held as narrow codes and their scales. The constructor wraps bytes with no copy.

    Parameters
    ----------
    data : array
        The codes: int8 for "int8", else uint8. 4-bit codes are two to a byte, the even element in
        the low nibble, as ``[..., K/2]`` or as gpt-oss's ``[..., K/32, 16]``.
    scales : array
        uint8 for the MX formats and nvfp4; float32, float16 or bfloat16 for int4; else float32.
        Both parts of q4_k, q5_k, q6_k and q5_0 are bytes: see docs/formats.md.
    format : str
    shape : tuple of int, optional
        The shape of the values. Needed only for an odd length of 4-bit codes.
    dtype : dtype
        What `dequantize` gives by default.
    block : "tensor", "row", int or (int, int), optional
        What shares a scale. The format's default if left out: it is never guessed.
    axis : int
        The axis of `shape` that the parts have last.
    tensor_scale : float or array
        nvfp4's float32 scale over `scales`: one in all, one a row, or one a group.
    groups : 1-D integers, optional
        The row counts that the array was quantized with.
    zero_points : array of uint8, optional
        int4: the code of zero under each scale, from 0 to 15. It is 8 if there are none.
    """

    __slots__ = (
        "data",
        "dtype",
        "groups",
        "scales",
        "scheme",
        "shape",
        "shares_scale",
        "tensor_scale",
        "zero_points",
    )

    data: Array
    scales: Array
    tensor_scale: Array | None
    groups: Array | None
    zero_points: Array | None
    shape: Shape
    dtype: DType
    # These two, `parts`, `from_parts` and `check_writable` are the interface for the rest of this
    # package. They are not part of the public API.
    scheme: Scheme
    shares_scale: bool  # it is a view, and one of its scales also covers values outside it

    def __init__(
        self,
        data: Array,
        scales: Array,
        format: str,
        *,
        shape: Sequence[int] | int | None = None,
        dtype: Any = ml_dtypes.bfloat16,
        block: Block | None = None,
        axis: int = -1,
        tensor_scale: Array | None = None,
        groups: Array | None = None,
        zero_points: Array | None = None,
    ) -> None:
        found = find_format(_NAME, format)
        data = _as_part("data", data, found.element.storage, found.element.dtype.name)
        scales = _as_part("scales", scales, found.scaling.dtype, found.scaling.byte_type)
        if tensor_scale is not None:
            tensor_scale = _as_part("tensor_scale", tensor_scale, FLOAT32)
        if zero_points is not None:
            zero_points = _as_zero_points(zero_points)
        stored = spec_of(data).shape
        packed = found.element.bits == 4 and groups is None  # a group a row would look alike
        if packed and is_gpt_oss_blocks(stored, spec_of(scales).shape):
            stored = (*stored[:-2], stored[-2] * stored[-1])
            data = data.reshape(stored)

        scheme = Scheme(
            format,
            checked_block(_NAME, found, block),
            checks.integer(_NAME, "axis", axis),
            row_scaled=tensor_scale is not None and _is_per_row(tensor_scale, stored),
            symmetric=zero_points is None,
        )
        if shape is not None:
            lengths = shape if isinstance(shape, Iterable) else [shape]
            shape = tuple([checks.integer(_NAME, "each length of shape", n) for n in lengths])
        parts = (data, scales, tensor_scale, as_counts(_NAME, groups), zero_points)
        dtype = checks.value_dtype(_NAME, dtype)
        with checks.blame(_NAME):
            shape = _shape_of_values(scheme, stored) if shape is None else shape
            self._assign(parts, scheme, Spec(shape, dtype))
            check_parts(scheme, shape, *[None if part is None else spec_of(part) for part in parts])

    @classmethod
    def from_parts(
        cls, parts: Sequence[Array], scheme: Scheme, spec: tuple[Shape, DType]
    ) -> "QuantizedArray":
        """Wrap parts that are known to fit."""
        q = object.__new__(cls)
        q._assign(parts, scheme, spec)
        return q

    def _assign(self, parts: Sequence[Array], scheme: Scheme, spec: tuple[Shape, DType]) -> None:
        self.data, self.scales, self.tensor_scale, self.groups, self.zero_points = parts
        self.shape, self.dtype = spec
        self.shares_scale = False
        if scheme.axis != -1:
            axis = checks.axis_index(scheme.axis, self.ndim)
            scheme = slicing.with_axis(scheme, -1 if axis >= self.ndim - 1 else axis)
        self.scheme = scheme
        if not is_compiling() and not _is_jax_pytree and "jax" in sys.modules:
            register_with_jax()  # jax.jit flattens its arguments before any call of ours runs

    def __getstate__(self) -> dict[str, Any]:
        """Arrays and Python's own values alone, so that a pickle outlives our private types."""
        state = {name: getattr(self, name) for name in (*PART_NAMES, "format", "block", "axis")}
        spec = {"shape": tuple(self.shape), "dtype": self.dtype.name}
        return {**state, **spec, "row_scaled": self.scheme.row_scaled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = Parts(*[state.get(name) for name in PART_NAMES])  # version 0.1 had no zero_points
        layout = [state[name] for name in ("format", "block", "axis", "row_scaled")]
        scheme = Scheme._make([*layout, parts.zero_points is None])
        spec = Spec(state["shape"], checks.value_dtype(_NAME, state["dtype"]))
        self._assign(parts, scheme, spec)

    @property
    def parts(self) -> tuple[Array, ...]:
        """In the order of `Parts`, but a plain tuple, which every call can afford to make."""
        return self.data, self.scales, self.tensor_scale, self.groups, self.zero_points

    def check_writable(self, function: str, name: str) -> None:
        """Raise if quantizing into this array would change values outside it."""
        if self.shares_scale:
            raise ValueError(
                f"{function}: {name} is a view that shares a scale, or its groups, with values "
                "outside it, and writing it would change them; write the whole array, or quantize "
                "with scales that lie within the view, such as block='row' for whole rows"
            )

    @property
    def _view(self) -> slicing.View:
        return slicing.View(Parts(*self.parts), self.scheme, self.shape, self.shares_scale)

    def _from_view(self, view: slicing.View) -> "QuantizedArray":
        q = self.from_parts(view.parts, view.scheme, (view.shape, self.dtype))
        q.shares_scale = view.shares_scale
        return q

    @property
    def format(self) -> str:
        return self.scheme.format

    @property
    def block(self) -> Block:
        return self.scheme.block

    @property
    def axis(self) -> int:
        """The axis that blocks run along: -1 for the last, else counted from the front."""
        return self.scheme.axis

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The count of values."""
        return prod(self.shape)

    @property
    def device(self) -> Any:
        """The `device` of `data`, as its own library names it."""
        return self.data.device

    @property
    def T(self) -> "QuantizedArray":
        """The transpose of a matrix: the same parts, with blocks along the other axis."""
        if self.ndim > 2:
            raise ValueError(
                f"{_NAME}.T needs a matrix, not shape {list(self.shape)}; "
                ".mT swaps the last two axes"
            )
        return self if self.ndim < 2 else self.mT

    @property
    def mT(self) -> "QuantizedArray":
        """The same parts with the last two axes swapped, one of which must be the blocked one."""
        if self.ndim < 2 or self.axis not in (-1, self.ndim - 2):
            raise ValueError(
                f"{_NAME}.mT needs two dimensions or more, with blocks along one of the last two, "
                f"not shape {list(self.shape)} and axis={self.axis}"
            )
        if self.groups is not None:
            raise ValueError(f"{_NAME}: an array with groups of rows cannot be transposed")
        scheme = slicing.with_axis(self.scheme, self.ndim - 2 if self.axis == -1 else -1)
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return self._from_view(slicing.View(Parts(*self.parts), scheme, shape, self.shares_scale))

    @property
    def nbytes(self) -> int:
        """The size of all the parts."""
        return sum(spec_of(part).nbytes for part in self.parts if part is not None)

    def map(self, fn: Callable[[Array], Array]) -> "QuantizedArray":
        """Apply `fn` to each part, as in ``q.map(cupy.asarray)``."""
        parts = Parts(*[None if part is None else fn(part) for part in self.parts])
        q = QuantizedArray(
            parts.data,
            parts.scales,
            self.format,
            shape=self.shape,
            dtype=self.dtype,
            block=self.block,
            axis=self.axis,
            tensor_scale=parts.tensor_scale,
            groups=parts.groups,
            zero_points=parts.zero_points,
        )
        if self.shares_scale:  # `fn` may have kept the memory, as torch.from_dlpack does
            q.shares_scale = True in slicing.shared_memory(Parts(*self.parts), Parts(*q.parts))
        return q

    def copy(self) -> "QuantizedArray":
        """A copy whose parts are contiguous."""
        spec = self.shape, self.dtype
        return self.from_parts(slicing.copied(Parts(*self.parts)), self.scheme, spec)

    __copy__ = copy

    def reshape(self, *shape: Any) -> "QuantizedArray":
        """The same values in another shape, in which the quantized axis stays whole.

        As in NumPy, one length may be -1, and the result is a view if the strides allow.
        """
        name = f"{_NAME}.reshape"
        lengths = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        wanted = tuple([checks.integer(name, "each length", length) for length in lengths])
        with checks.blame(name):
            return self._from_view(slicing.reshape(self._view, wanted))

    def get(self) -> "QuantizedArray":
        """A copy with NumPy parts."""
        return self.map(host_copy)

    def astype(self, dtype: Any) -> Array:
        """The values: ``dequantize(q, dtype)``."""
        decoding = Decoding(self.scheme, self.shape, checks.value_dtype(f"{_NAME}.astype", dtype))
        return call_one(DEQUANTIZE, decoding, self.parts, None)

    def elements(self) -> np.ndarray:
        """The unscaled elements on the host, unpacked and laid out as `data`."""
        element, moved = FORMATS[self.format].element, self.scheme.moved(self.shape)
        if FORMATS[self.format].is_k_quant:
            return k_quants.elements(element, to_host(self.data), to_host(self.scales))
        codes = elements.unpack(element, np.atleast_1d(to_host(self.data)), moved[-1])
        return elements.decode(element, codes).reshape(moved if self.shape else ())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d QuantizedArray")
        return self.shape[0]

    def __getitem__(self, key: Any) -> "QuantizedArray":
        """NumPy's indexing. Integers, slices, ``...`` and None give a view, on any axis.

        An array of integers on the first axis gathers rows or experts into a copy. Cutting a scale
        block or a byte is a ValueError. A per-row or per-tensor scale is shared by the views.
        """
        with checks.blame(f"indexing a {_NAME}"):
            return self._from_view(slicing.index(self._view, key))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("a QuantizedArray holds codes: cuquant.dequantize gives its values")

    def __repr__(self) -> str:
        details = f"{self.format}, shape={self.shape}, dtype={self.dtype}, block={self.block!r}"
        if self.axis != -1:
            details += f", axis={self.axis}"
        if self.scheme.row_scaled:
            details += ", row_scaled"
        if not self.scheme.symmetric:
            details += ", zero points"
        kind = find_kind(self.data)  # JAX may have put anything in place of the parts
        if kind is None or (device := kind.device(self.data)) == TRACED:
            return f"{_NAME}({details}, traced)"
        if self.groups is not None:
            details += f", {spec_of(self.groups).size} groups"
        return f"{_NAME}({details}, {self.nbytes:,} bytes on {device_name(device)})"


def _as_part(name: str, value: Any, dtype: DType, float_type: str | None = None) -> Array:
    """`float_type` names the narrow float that the part's bytes stand for, if any."""
    array = as_array(_NAME, name, value, dtype)
    codes = kind_of(array).as_codes(array)
    if codes is not array:
        given = str(array.dtype).removeprefix("torch.").removesuffix("_x2")
        if given != float_type:
            raise TypeError(
                f"{_NAME}: this format's {name} cannot be {given}; "
                f"if its bytes are right, view them as {dtype}"
            )
    return codes


def _as_zero_points(value: Any) -> Array:
    """Their range is checked where that needs no copy, and so no wait for a GPU."""
    array = _as_part("zero_points", value, UINT8)
    is_readable = not is_compiling() and isinstance(array, np.ndarray) and array.dtype == UINT8
    if is_readable and array.max(initial=0) > _HIGHEST_CODE:
        raise ValueError(
            f"{_NAME}: zero_points must be from 0 to {_HIGHEST_CODE}, one to a byte, "
            f"and one is {array.max()}"
        )
    return array


def register_with_jax() -> None:
    global _is_jax_pytree
    with _JAX_LOCK:  # JAX refuses a second registration
        if not _is_jax_pytree:
            from cuquant.quantized import jax_tree

            jax_tree.register(QuantizedArray)
            _is_jax_pytree = True


def _is_per_row(tensor_scale: Array, data: Shape) -> bool:
    # A group's scales are 1-D under a matrix, so the ranks tell the two apart.
    return 0 < len(spec_of(tensor_scale).shape) == len(data)


def _shape_of_values(scheme: Scheme, data: Shape) -> Shape:
    if not data:
        return ()
    *leading, width = data
    axis = checks.axis_index(scheme.axis, len(data))
    return (*leading[:axis], width * 8 // FORMATS[scheme.format].element.bits, *leading[axis:])
