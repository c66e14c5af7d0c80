"""Formats as data, and the shapes of the parts that each one stores."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, INT8, UINT8, DType, Shape, Spec, ceil_div

Block: TypeAlias = str | int | tuple[int, int]

RUN_LENGTHS = tuple(2**power for power in range(4, 13))
TILE_SIDES = (16, 32, 64, 128)
MX_BLOCK = 32
MX_RULES = ("rceil", "floor", "even", "ceil")


@dataclass(frozen=True)
class Element:
    name: str  # also its struct in the kernels
    bits: int
    largest: float
    dtype: DType  # unpacked, on the host
    storage: DType = UINT8


INTEGER = Element("Int8", 8, 127.0, INT8, storage=INT8)
E4M3 = Element("E4M3", 8, 448.0, np.dtype(ml_dtypes.float8_e4m3fn))
E5M2 = Element("E5M2", 8, 57344.0, np.dtype(ml_dtypes.float8_e5m2))
E2M1 = Element("E2M1", 4, 6.0, np.dtype(ml_dtypes.float4_e2m1fn))
NF4 = Element("NF4", 4, 1.0, FLOAT32)


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    family: Literal["int8", "fp8", "mx", "nvfp4", "nf4"]  # how scales are computed and stored
    blocks: tuple[Block, ...]  # the default first
    scale_rules: tuple[str, ...]  # the default first

    @property
    def scale_dtype(self) -> DType:
        return UINT8 if self.family in ("mx", "nvfp4") else FLOAT32


_TILES = tuple((rows, columns) for rows in TILE_SIDES for columns in TILE_SIDES)
_ANY_BLOCK = ("tensor", "row", *RUN_LENGTHS, *_TILES)

FORMATS = {
    format.name: format
    for format in (
        Format("int8", INTEGER, "int8", _ANY_BLOCK, ("absmax",)),
        Format("fp8_e4m3", E4M3, "fp8", _ANY_BLOCK, ("absmax", "pow2")),
        Format("fp8_e5m2", E5M2, "fp8", _ANY_BLOCK, ("absmax", "pow2")),
        Format("mxfp8", E4M3, "mx", (MX_BLOCK,), MX_RULES),
        Format("mxfp8_e5m2", E5M2, "mx", (MX_BLOCK,), MX_RULES),
        Format("mxfp4", E2M1, "mx", (MX_BLOCK,), MX_RULES),
        Format("nvfp4", E2M1, "nvfp4", (16, (16, 16)), ("absmax", "mse")),
        Format("nf4", NF4, "nf4", (64, "tensor", "row", *RUN_LENGTHS), ("absmax",)),
    )
}


def find_format(function: str, name: object) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"{function}: format must be a name such as 'mxfp4', not {name!r}")
    if name not in FORMATS:
        raise ValueError(f"{function}: unknown format {name!r}; choose {checks.either(FORMATS)}")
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
    choices = ["'tensor'", "'row'", "a power of two from 16 to 4096"]
    if _TILES[0] in format.blocks:
        choices.append("a pair of powers of two from 16 to 128")
    return f"block={checks.either(choices)}"


class Scheme(NamedTuple):
    """How an array is cut into scaled blocks: all that decoding needs beside the parts."""

    format: str
    block: Block
    axis: int = -1
    row_scaled: bool = False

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

    def parts(self, shape: Shape, groups: Spec | None) -> tuple[Spec, Spec, Spec | None]:
        """The data, scales and tensor_scale of an array of `shape`."""
        format = FORMATS[self.format]
        *leading, width = self.moved(shape)
        whole = () if groups is None else self._group_shape(shape, groups)
        each_row = (*leading, 1)

        if format.element.bits == 4:
            data: Shape = (*leading, ceil_div(width, 2))
        else:
            data = (*leading, width) if shape else ()

        if isinstance(self.block, tuple):
            if not leading:
                raise ValueError(f"block={self.block} needs two dimensions, not {list(shape)}")
            rows, columns = self.block
            scales: Shape = (*leading[:-1], ceil_div(leading[-1], rows), ceil_div(width, columns))
        elif isinstance(self.block, int):
            scales = (*leading, ceil_div(width, self.block))
        else:
            scales = each_row if self.block == "row" else whole

        tensor_scale = Spec(each_row if self.row_scaled else whole, FLOAT32)
        return (
            Spec(data, format.element.storage),
            Spec(scales, format.scale_dtype),
            tensor_scale if format.family == "nvfp4" else None,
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
    """What an MX rule adds to the bits of a block's peak before taking its exponent."""
    mantissa_field = 0x7FFFFF
    largest_bits = int(np.float32(element.largest).view(np.uint32))
    return {
        "floor": 0,
        "ceil": mantissa_field,
        "even": 1 << (22 - ml_dtypes.finfo(element.dtype).nmant),
        "rceil": mantissa_field - (largest_bits & mantissa_field),
    }[rule]
