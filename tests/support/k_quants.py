"""Random arrays of the K-quants and q5_0, which `quantize` cannot make."""

import numpy as np

import cuquant as cq
from cuquant.core.arrays import FLOAT16, FLOAT32, UINT8
from cuquant.core.formats import FORMATS, Scheme

K_QUANTS = [name for name, format in FORMATS.items() if format.is_k_quant]


def random_k_quant(rng, format, shape, size=0.05, exact_terms=True):
    """Its values are about `size`.

    A GEMM rounds a group's scale and the value of its middle code to 16 bits. With `exact_terms`,
    those of q4_k and q5_k lose nothing, so that each weight's error is relative to itself, as it is
    in other formats.
    """
    kind = FORMATS[format]
    specs, bits = Scheme(format, kind.blocks[0]).parts(shape, None, FLOAT32), kind.element.bits
    data, headers = (rng.integers(0, 256, spec.shape, UINT8) for spec in specs[:2])
    blocks = headers.reshape(-1, kind.scaling.per_block)
    size *= 32 if format == "q5_0" else 1  # which has no scales under d
    d = size / 2 ** (bits + 4) * np.exp2(rng.uniform(-1, 1, (len(blocks), 2)))
    d = np.clip(d, 2.0**-24, 1.0)
    if format in ("q4_k", "q5_k"):
        blocks &= 63
        d = np.exp2(np.rint(np.log2(d[:, :1]))) if exact_terms else d
        d = d * [1, 2 ** (bits - 1)]
    blocks[:, :4] = (d * rng.choice([-1, 1], (len(blocks), 1))).astype(FLOAT16).view(UINT8)
    return cq.QuantizedArray(data, headers, format)


def d_and_dmin(weight):
    """A writable view of them, `[..., blocks, 2]`. q6_k and q5_0 leave the second unused."""
    per_block = FORMATS[weight.format].scaling.per_block
    return weight.scales.reshape(
        *weight.shape[:-1], weight.scales.shape[-1] // per_block, per_block
    )[..., :4].view(FLOAT16)


def enlarge_blocks(rng, weight, chosen):
    """Lifts the larger of d and dmin to between 1 and 65504, in the blocks that `chosen` masks.

    Both take the same power of two, so exact terms stay exact.
    """
    pairs = d_and_dmin(weight)
    values = pairs[chosen].astype(FLOAT32)
    exponents = np.frexp(np.abs(values).max(axis=-1, keepdims=True))[1]
    pairs[chosen] = np.ldexp(values, rng.integers(1, 17, exponents.shape) - exponents)
