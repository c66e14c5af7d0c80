"""Describes x to the kernels, and decides whether a quantized x stays in 8 bits (W8A8, W4A8)."""

import numpy as np

from cuquant.core.arrays import BFLOAT16, FLOAT16, DType
from cuquant.core.formats import E2M1, E4M3, E5M2, FORMATS, INTEGER8, MX_SCALING, Scheme
from cuquant.core.options import Recipe
from cuquant.cuda.gemm.inputs import QuantizedInput, dequantized
from cuquant.cuda.gemm.problem import InputKind, Problem
from cuquant.cuda.gemm.weights import Weight
from cuquant.cuda.runtime.params import Buffer, Struct, struct
from cuquant.cuda.runtime.plan import TURING, Plan

GROUP_SIZE = 128  # kInputGroupSize in formats/inputs.cuh
FP8_ARCHITECTURE = 89  # the first with FP8 tensor cores
_MAX_INT8_K = 2**17 - 1  # an int32 accumulator cannot overflow up to here
_UNGROUPED = ("tensor", "row")

Input = Buffer | QuantizedInput


def stays_in_8_bits(plan: Plan, scheme: Scheme, weight: Weight) -> bool:
    """Whether the 8-bit tensor cores can multiply an x of this scheme by the weight.

    Scales are applied after each K block of 128, so none may change within one. mxfp4's are the
    exception, since formats/to_e4m3.cuh folds their ratios into the values.
    """
    x_element, mma_element = FORMATS[scheme.format].element, weight.kind.decoder.mma_element
    block = weight.packed.scheme.block
    if plan.device.architecture <= TURING:
        return False
    if weight.transpose or scheme.block not in (*_UNGROUPED, GROUP_SIZE):
        return False
    if x_element is INTEGER8:
        is_ungrouped = scheme.block in _UNGROUPED and block in _UNGROUPED
        return mma_element is INTEGER8 and is_ungrouped and weight.columns <= _MAX_INT8_K
    if not {x_element, mma_element} <= {E4M3, E5M2} or plan.device.architecture < FP8_ARCHITECTURE:
        return False
    if weight.packed.format.scaling is MX_SCALING:
        return weight.element is E2M1
    return block in (*_UNGROUPED, GROUP_SIZE, (GROUP_SIZE, GROUP_SIZE))


def is_fusable(plan: Plan, recipe: Recipe, weight: Weight) -> bool:
    """Whether quantizing x by `recipe` can be fused into the kernel before this GEMM.

    That kernel is the sort by expert (experts/sort.cu), or another GEMM with its epilogue.
    """
    scheme = recipe.scheme
    is_supported = scheme.block != "tensor" and recipe.scale_rule == "absmax"
    return is_supported and stays_in_8_bits(plan, scheme, weight)


def for_kernels(plan: Plan, x: Input, weight: Weight) -> Input:
    """x as the kernels take it: 8-bit codes if they can, and otherwise 16-bit values."""
    plan.device.check_mma(x.dtype if isinstance(x, Buffer) else None, "x")
    keeps_codes = isinstance(x, QuantizedInput) and stays_in_8_bits(plan, x.scheme, weight)
    return x if keeps_codes else dequantized(plan, x)


def values_of(x: Input) -> Buffer:
    return x if isinstance(x, Buffer) else x.data


def problem_of(m: int, x: Input, weight: Weight, invariant: bool) -> Problem:
    return problem_for(m, x.dtype if isinstance(x, Buffer) else x.scheme, weight, invariant)


def problem_for(m: int, x: DType | Scheme, weight: Weight, invariant: bool) -> Problem:
    """As `problem_of`, for an x that need not exist yet, given by its 16-bit dtype or scheme."""
    n, k = (weight.columns, weight.rows) if weight.transpose else (weight.rows, weight.columns)
    if isinstance(x, Scheme):
        inputs = InputKind(FORMATS[x.format].element, x.block == GROUP_SIZE)
        dtype = _gemv_dtype(inputs, weight)
    else:
        inputs, dtype = None, x
    return Problem(weight.kind, m, n, k, weight.transpose, weight.experts, dtype, inputs, invariant)


def _gemv_dtype(inputs: InputKind, weight: Weight) -> DType:
    """The 16-bit type to which a GEMV kernel converts an 8-bit x.

    Converting to float16 takes fewer instructions, but float32 group scales need bfloat16's range.
    """
    kind = weight.kind
    return BFLOAT16 if inputs.has_groups or (kind.span and not kind.converts_to_e4m3) else FLOAT16


def scales_per_row(x: Input) -> int:
    return x.scales.shape[-1] if isinstance(x, QuantizedInput) and x.scales.shape else 0


def input_struct(plan: Plan, x: Input, folds_weight_scale: bool = False) -> Struct:
    """One of the structs of formats/inputs.cuh."""
    if isinstance(x, Buffer):
        return struct("Input16Bit", values=x)
    per_group = "kPerGroupWithWeightScale" if folds_weight_scale else "kPerGroup"
    return struct(
        "Input8Bit",
        FORMATS[x.scheme.format].element.name,
        per_group if x.scheme.block == GROUP_SIZE else "kPerToken",
        values=x.data,
        first_scale=plan.scalar(x.scales),
        scales_per_row=np.int32(scales_per_row(x)),
    )
