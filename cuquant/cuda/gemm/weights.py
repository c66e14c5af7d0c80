"""Describes a weight to the planner, and to the kernels as the `Weight` of formats/weight.cuh."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cuquant.core.arrays import FLOAT32
from cuquant.core.formats import INT4_ZERO, INTEGER4, Q4_K, Q5_K, Q6_K, Element
from cuquant.core.packed import Packed
from cuquant.cuda.elementwise.quantization import BYTE_ENCODINGS, k_quant_headers
from cuquant.cuda.gemm.problem import WeightKind
from cuquant.cuda.gemm.tilings import CHUNK_BYTES
from cuquant.cuda.runtime.params import Buffer, Struct, instance, struct
from cuquant.cuda.runtime.plan import Plan

MAX_SPAN = 128  # the GEMM kernel's usual K block, within which it fetches scales
_LINE_BYTES = 128
_WHOLE_ROW_SHIFT = 31  # maps every column to scale 0


@dataclass(frozen=True)
class Weight:
    """One matrix or a stack of experts, with its bias, and the way in which one GEMM reads it."""

    packed: Packed
    bias: Buffer | None
    transpose: bool = False
    interleaves_halves: bool = False  # the row order `InterleavedHalves`

    @property
    def element(self) -> Element:
        return self.packed.element

    @property
    def experts(self) -> int | None:
        return self.packed.shape[0] if len(self.packed.shape) == 3 else None

    @property
    def rows(self) -> int:
        return self.packed.shape[-2]

    @property
    def columns(self) -> int:
        return self.packed.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.columns * self.element.bits // 8

    @property
    def has_whole_lines(self) -> bool:
        """Whether rows are whole cache lines. If not, a line must stay cached between two reads."""
        return self.row_bytes % _LINE_BYTES == 0

    @cached_property
    def _outer_scale(self) -> Buffer | None:
        """The per-channel or per-tensor float32 scale that is applied apart from any groups'."""
        packed = self.packed
        if not packed.scheme or packed.format.scaling.takes_value_dtype:
            return None
        block = packed.scheme.block
        if block == "tensor" or (block == "row" and not self.transpose):
            return packed.scales
        return packed.tensor_scale

    @cached_property
    def _group(self) -> tuple[int, int] | None:
        """The rows and columns of a group, if there are groups. 0 columns stand for a whole row."""
        if self._outer_scale is self.packed.scales:  # also true if both are None
            return None
        block = self.packed.scheme.block
        return block if isinstance(block, tuple) else (1, 0 if isinstance(block, str) else block)

    @property
    def _span(self) -> int | None:
        if not self._group:
            return None
        span = min(self._group[1] or MAX_SPAN, MAX_SPAN)
        # The padding past K must get a scale of its own in int4, where its code is not a zero.
        has_nonzero_padding = self.element is INTEGER4 and not self.transpose
        return math.gcd(span, self.columns) if has_nonzero_padding else span

    @cached_property
    def kind(self) -> WeightKind:
        if self.packed.scheme and self.packed.format.is_k_quant:
            span, has_minimums = 16 if self.element is Q6_K else 32, self.element in (Q4_K, Q5_K)
            return WeightKind(self.element, span, 1, has_minimums)
        is_128x128 = self._group == (128, 128)
        # A tile of 128 channels takes 64 rows from each half of W. Those share one scale only if
        # each half starts on a multiple of 64 rows.
        is_interleaved = is_128x128 and self.interleaves_halves and self.rows % 128 == 0
        return WeightKind(
            self.element,
            self._span,
            self.packed.scales.dtype.itemsize if self.packed.scheme else 0,
            has_zero_points=self.packed.zero_points is not None,
            has_2d_groups=self._group is not None and self._group[0] > 1,
            has_128x128_scales=is_128x128 and not self.interleaves_halves,
            has_interleaved_128x128_scales=is_interleaved,
        )

    def struct(self, plan: Plan, shared_table: bool, max_span: int = MAX_SPAN) -> Struct:
        """The kernel parameter that describes this weight.

        `max_span` caps the span (formats/scales.cuh). A kernel that gains nothing from longer spans
        then has fewer variants to compile.
        """
        scales, zeros = self._scales(plan, max_span), self._zeros()
        return struct(
            "Weight",
            self.element.name + "InShared" * shared_table,
            scales,
            zeros,
            "InterleavedHalves" if self.interleaves_halves else "AsStored",
            codes=self.packed.data,
            scales=scales,
            zeros=zeros,
            rows=np.int32(self.rows),
            chunks=np.int32(self.columns * self.kind.chunk_bits // 8 // CHUNK_BYTES),
        )

    def _scales(self, plan: Plan, max_span: int) -> Struct:
        outer = self._outer(plan)
        values, encoding = self.packed.scales, "KQuantScale"
        if self.kind.is_k_quant:
            values = k_quant_headers(plan, self.packed.format, values)
            sizes = {"per_row": np.int32(values.shape[-1] // 4), "rows": np.int32(self.rows)}
            layout = struct("KQuantHeaders", self.element.name, **sizes)
        else:
            layout = self._layout(outer, max_span)
            values, encoding = (values, self._encoding()) if self._group else (None, "NoScale")
        return struct("Scales", encoding, layout, outer, values=values, layout=layout, outer=outer)

    def _encoding(self) -> str:
        if byte_type := self.packed.format.scaling.byte_type:
            return BYTE_ENCODINGS[byte_type]
        dtype = self.packed.scales.dtype
        return "Float32Scale" if dtype == FLOAT32 else instance("HalfScale", dtype)

    def _outer(self, plan: Plan) -> Struct:
        scale = self._outer_scale
        if scale is None:
            return struct("NoOuter")
        if scale.shape and self.transpose:
            return struct("OuterOnWeights", per_row=scale)
        return struct("OuterInEpilogue", first=plan.scalar(scale), is_per_row=bool(scale.shape))

    def _layout(self, outer: Struct, max_span: int) -> Struct:
        scales, (rows, columns) = self.packed.scales, self._group or (1, 0)
        *_, scale_rows, per_row = scales.shape if self._group else (0, 0)
        sizes = {"per_row": np.int32(per_row), "rows": np.int32(scale_rows)}
        # The GEMV kernels fetch all of a chunk's one-byte scales in one aligned load.
        chunk_scales = max(CHUNK_BYTES * 8 // self.element.bits // max(columns, 1), 1)
        are_bytes = self._group and self.packed.format.scaling.byte_type
        if (
            are_bytes
            and outer.type != "OuterOnWeights"
            and rows == 1
            and scales.misalignment % chunk_scales == 0
        ):
            return struct("DenseByteScales", columns, **sizes)
        return struct(
            "ScaleGrid",
            min(self.kind.span or MAX_SPAN, max_span),
            **sizes,
            row_shift=np.int32(rows.bit_length() - 1),
            column_shift=np.int32(columns.bit_length() - 1 if columns else _WHOLE_ROW_SHIFT),
        )

    def _zeros(self) -> Struct:
        if self.kind.is_k_quant:
            return struct("FixedZero", 2 ** (3 + self.kind.decoder.high_bits))
        if self.packed.zero_points is not None:
            return struct("ZeroPoints", codes=self.packed.zero_points)
        return struct("FixedZero", INT4_ZERO) if self.element is INTEGER4 else struct("NoZero")
