"""All that the choice of a kernel depends on: a GEMM's shape, and the kinds of its operands."""

from typing import NamedTuple

from cuquant.core.arrays import BFLOAT16, DType, ceil_div
from cuquant.core.formats import PLAIN, Q4_K, Q5_0, Q5_K, Q6_K, Element
from cuquant.cuda.gemm.decoders import DECODERS, Decoder


class WeightKind(NamedTuple):
    element: Element
    # The weights of a row for which a kernel fetches one scale: see formats/scales.cuh. None if the
    # only scales are per-channel or per-tensor ones that the epilogue applies.
    span: int | None
    scale_bytes: int = 1
    has_zero_points: bool = False  # or minimums, in q4_k and q5_k
    has_2d_groups: bool = False  # a scale covers several rows
    has_128x128_scales: bool = False
    # The weight has 128 x 128 scales, but the kernel interleaves its two halves. So one scale
    # covers a tile's even channels, and another its odd ones.
    has_interleaved_128x128_scales: bool = False

    @property
    def decoder(self) -> Decoder:
        return DECODERS[self.element]

    @property
    def chunk_bits(self) -> int:
        """The bits of each code that the kernels load in 16-byte chunks."""
        return 4 if self.is_k_quant else self.element.bits

    @property
    def is_k_quant(self) -> bool:
        return self.element in (Q4_K, Q5_0, Q5_K, Q6_K)

    @property
    def is_sub_byte(self) -> bool:
        return self.element.bits < 8

    @property
    def is_plain(self) -> bool:
        """Whether the weights are 16-bit values that are not quantized."""
        return self.element is PLAIN

    @property
    def converts_to_e4m3(self) -> bool:
        """Whether the 8-bit tensor cores need its codes converted, as in W4A8."""
        return self.decoder.mma_element not in (None, self.element)

    @property
    def has_row_scales(self) -> bool:
        """Whether W has group scales that can differ within a block of 128 channels."""
        return self.span is not None and not self.has_128x128_scales

    @property
    def bytes_per_value(self) -> float:
        """The storage for one weight, including its share of the scales and zero points."""
        scales = (self.scale_bytes + self.has_zero_points) / self.span if self.span else 0
        return (self.chunk_bits + self.decoder.high_bits) / 8 + scales


class InputKind(NamedTuple):
    """Describes an x that the kernels read as 8-bit codes."""

    element: Element
    has_groups: bool  # a scale for each 128 values along K, rather than per-token or per-tensor


class Problem(NamedTuple):
    """y is [m, n] and x is [m, k]. W is [n, k], or with `transpose` [k, n]."""

    weight: WeightKind
    m: int  # with experts, the number of assignments: tokens times top-k
    n: int
    k: int
    transpose: bool = False
    experts: int | None = None
    dtype: DType = BFLOAT16  # of the 16-bit tensor cores' operands
    inputs: InputKind | None = None  # None for a 16-bit x
    invariant: bool = False  # batch invariance: a token's result has the same bits in any batch
    # The bytes of y for each channel, which a gated activation halves. 0 if TMA cannot store y.
    result_bytes: int = 0

    @property
    def is_gated(self) -> bool:
        return self.result_bytes == 1

    @property
    def input_bytes(self) -> int:
        return 1 if self.inputs else 2

    def m_tiles(self, block_m: int) -> int:
        """The tiles along M. With experts it is an estimate: only the device knows the routing."""
        tiles = ceil_div(self.m, block_m)
        return tiles if self.experts is None else min(self.m, max(self.experts, tiles))
