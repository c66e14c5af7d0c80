"""Formats as data, and the shapes of the parts that each one stores."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, INT8, UINT8, DType, Shape, Spec, ceil_div

Block: TypeAlias = str | int | tuple[int, int]

RUN_LENGTHS = tuple(2**power for power in range(4, 13))
TILE_SIDES = (16, 32, 64, 128)
MX_BLOCK = 32
MX_RULES = ("rceil", "floor", "even", "ceil")
INT4_ZERO = 8  # the code of zero, where there are no zero points
K_BLOCK = 256  # values in a block of GGUF's K-quants
K_HEADER_BYTES = 20  # which hold such a block's scales


@dataclass(frozen=True)
class Element:
    name: str  # also its struct in the kernels
    bits: int
    largest: float
    dtype: DType  # unpacked, on the host
    storage: DType = UINT8


INTEGER8 = Element("Int8", 8, 127.0, INT8, storage=INT8)
INTEGER4 = Element("Int4", 4, 7.0, INT8)
E4M3 = Element("E4M3", 8, 448.0, np.dtype(ml_dtypes.float8_e4m3fn))
E5M2 = Element("E5M2", 8, 57344.0, np.dtype(ml_dtypes.float8_e5m2))
E2M1 = Element("E2M1", 4, 6.0, np.dtype(ml_dtypes.float4_e2m1fn))
NF4 = Element("NF4", 4, 1.0, FLOAT32)
Q4_K = Element("KQuant<4>", 4, 15.0, INT8)
Q5_K = Element("KQuant<5>", 5, 31.0, INT8)
Q6_K = Element("KQuant<6>", 6, 32.0, INT8)
Q5_0 = Element("KQuant<5, 32>", 4, 16.0, INT8)  # its fifth bits are stored with the scales
PLAIN = Element("Plain", 16, np.inf, FLOAT32)  # of a GEMM's weight that is not quantized


@dataclass(frozen=True, eq=False)
class Scaling:
    """How a format's scales are stored. Each back end keeps the rule that computes them."""

    options: tuple[str, ...]  # which of Quantizer's keywords apply, beside those that always do
    dtype: DType = FLOAT32
    takes_value_dtype: bool = False  # any of the three in place of `dtype`, and x's if computed
    byte_type: str | None = None  # the narrow float in ml_dtypes that uint8 scales stand for
    has_tensor_scale: bool = False  # a float32 scale lies over them
    may_be_delayed: bool = False
    per_block: int = 1  # items of `scales`


_COMMON = ("scale", "groups", "rounding")
INT8_SCALING = Scaling((*_COMMON, "qmin", "qmax"))
INT4_SCALING = Scaling(("symmetric",), takes_value_dtype=True)
FP8_SCALING = Scaling((*_COMMON, "amax_epsilon"), may_be_delayed=True)
MX_SCALING = Scaling(("groups", "rounding"), UINT8, byte_type="float8_e8m0fnu")
NVFP4_SCALING = Scaling(
    (*_COMMON, "row_scaled"), UINT8, byte_type="float8_e4m3fn", has_tensor_scale=True
)
NF4_SCALING = Scaling(("scale", "groups"))
K_SCALING = Scaling((), UINT8, per_block=K_HEADER_BYTES)
Q5_0_SCALING = Scaling((), UINT8, per_block=8)


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    scaling: Scaling
    blocks: tuple[Block, ...]  # the default first
    scale_rules: tuple[str, ...]  # the default first; none if we only read this format

    @property
    def is_k_quant(self) -> bool:
        """q5_0 counts as one, since it has their order of codes and their kernels."""
        return self.scaling in (K_SCALING, Q5_0_SCALING)


_TILES = tuple((rows, columns) for rows in TILE_SIDES for columns in TILE_SIDES)
_ANY_BLOCK = ("tensor", "row", *RUN_LENGTHS, *_TILES)

FORMATS = {
    format.name: format
    for format in (
        Format("int8", INTEGER8, INT8_SCALING, _ANY_BLOCK, ("absmax",)),
        Format("fp8_e4m3", E4M3, FP8_SCALING, _ANY_BLOCK, ("absmax", "pow2")),
        Format("fp8_e5m2", E5M2, FP8_SCALING, _ANY_BLOCK, ("absmax", "pow2")),
        Format("mxfp8", E4M3, MX_SCALING, (MX_BLOCK,), MX_RULES),
        Format("mxfp8_e5m2", E5M2, MX_SCALING, (MX_BLOCK,), MX_RULES),
        Format("mxfp4", E2M1, MX_SCALING, (MX_BLOCK,), MX_RULES),
        Format("nvfp4", E2M1, NVFP4_SCALING, (16, (16, 16)), ("absmax", "mse")),
        Format("nf4", NF4, NF4_SCALING, (64, "tensor", "row", *RUN_LENGTHS), ("absmax",)),
        Format("int4", INTEGER4, INT4_SCALING, (128, "row", *RUN_LENGTHS), ("absmax",)),
        Format("q4_k", Q4_K, K_SCALING, (K_BLOCK,), ()),
        Format("q5_k", Q5_K, K_SCALING, (K_BLOCK,), ()),
        Format("q6_k", Q6_K, K_SCALING, (K_BLOCK,), ()),
        Format("q5_0", Q5_0, Q5_0_SCALING, (32,), ()),
    )
}
# Those that `quantize` can make.
TARGET_FORMATS = {name: format for name, format in FORMATS.items() if format.scale_rules}


def find_format(function: str, name: object, to_make: bool = False) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"{function}: format must be a name such as 'mxfp4', not {name!r}")
    if name not in FORMATS or (to_make and not FORMATS[name].scale_rules):
        problem = f"{name} can be read from GGUF files, but not made"
        problem = problem if name in FORMATS else f"unknown format {name!r}"
        choices = checks.either(TARGET_FORMATS if to_make else FORMATS)
        raise ValueError(f"{function}: {problem}; choose {choices}")
    return FORMATS[name]


def checked_block(function: str, format: Format, block: object) -> Block:
    if block is None:
        return format.blocks[0]
    if isinstance(block, tuple | list):
        block = tuple([checks.integer(function, "each side of block", side) for side in block])
    elif not isinstance(block, str):
        block = checks.integer(function, "block", block)
    if block not in format.blocks:
        raise ValueError(f"{function}: {format.name} takes {_blocks_of(format)}, not {block!r}")
    return format.blocks[format.blocks.index(block)]


def _blocks_of(format: Format) -> str:
    if "row" not in format.blocks:
        return f"block={checks.either(format.blocks)}"
    choices = [repr(name) for name in ("tensor", "row") if name in format.blocks]
    choices.append("a power of two from 16 to 4096")
    if _TILES[0] in format.blocks:
        choices.append("a pair of powers of two from 16 to 128")
    return f"block={checks.either(choices)}"


class Parts(NamedTuple):
    """What a quantized array stores: arrays, or their specs or buffers. Absent ones are None."""

    data: Any
    scales: Any
    tensor_scale: Any = None
    groups: Any = None
    zero_points: Any = None


PART_NAMES = Parts._fields


class Scheme(NamedTuple):
    """How an array is cut into scaled blocks: all that decoding needs beside the parts."""

    format: str
    block: Block
    axis: int = -1
    row_scaled: bool = False
    symmetric: bool = True  # or else there are zero points

    @property
    def widest_block(self) -> Block:
        """What shares the widest scale: the `tensor_scale` if there is one."""
        if FORMATS[self.format].scaling.has_tensor_scale:
            return "row" if self.row_scaled else "tensor"
        return self.block

    @property
    def tile_rows(self) -> int:
        """The height of a tile, or 1 if the blocks are not tiles."""
        return self.block[0] if isinstance(self.block, tuple) else 1

    def moved(self, shape: Shape) -> Shape:
        """`shape` with the blocked axis last, as the parts are laid out."""
        axis = checks.axis_index(self.axis, len(shape))
        return (*shape[:axis], *shape[axis + 1 :], shape[axis]) if shape else (1,)

    def joins_rows(self, width: int) -> bool:
        """Whether the parts would hold the same bytes if all the rows of `width` were one."""
        if isinstance(self.block, tuple) or self.block == "row" or self.row_scaled:
            return False
        per_byte = 8 // FORMATS[self.format].element.bits
        return width % (self.block if isinstance(self.block, int) else per_byte) == 0

    def parts(self, shape: Shape, groups: Spec | None, dtype: DType) -> Parts:
        """The specs of the parts that values of `shape` and `dtype` are quantized to."""
        format = FORMATS[self.format]
        *leading, width = self.moved(shape)
        whole = () if groups is None else self._group_shape(shape, groups)
        each_row = (*leading, 1)

        if format.is_k_quant and isinstance(self.block, int) and width % self.block:
            raise ValueError(f"{self.format} needs a multiple of {self.block} values, not {width}")
        data: Shape = (*leading, ceil_div(width * format.element.bits, 8))
        if not shape and format.element.bits == 8:
            data = ()

        if isinstance(self.block, tuple):
            if not leading:
                raise ValueError(f"block={self.block} needs two dimensions, not {list(shape)}")
            rows, columns = self.block
            scales: Shape = (*leading[:-1], ceil_div(leading[-1], rows), ceil_div(width, columns))
        elif isinstance(self.block, int):
            scales = (*leading, ceil_div(width, self.block) * format.scaling.per_block)
        else:
            scales = each_row if self.block == "row" else whole

        scaling = format.scaling
        tensor_scale = Spec(each_row if self.row_scaled else whole, FLOAT32)
        return Parts(
            data=Spec(data, format.element.storage),
            scales=Spec(scales, dtype if scaling.takes_value_dtype else scaling.dtype),
            tensor_scale=tensor_scale if scaling.has_tensor_scale else None,
            groups=groups,
            zero_points=None if self.symmetric else Spec(scales, UINT8),
        )

    def _group_shape(self, shape: Shape, groups: Spec) -> Shape:
        if len(groups.shape) != 1:
            raise ValueError(f"groups must be a 1-D list of row counts, not {groups}")
        if len(shape) != 2 or self.axis not in (1, -1) or isinstance(self.block, tuple):
            raise ValueError(
                "groups needs a matrix, axis=-1 and no tiles, "
                f"not shape {list(shape)}, axis={self.axis} and block={self.block!r}"
            )
        return groups.shape


def mx_carry(element: Element, rule: str) -> int:
    """What an MX rule adds to the bits of a block's amax before taking its exponent."""
    mantissa_field = 0x7FFFFF
    largest_bits = int(np.float32(element.largest).view(np.uint32))
    return {
        "floor": 0,
        "ceil": mantissa_field,
        "even": 1 << (22 - ml_dtypes.finfo(element.dtype).nmant),
        "rceil": mantissa_field - (largest_bits & mantissa_field),
    }[rule]
