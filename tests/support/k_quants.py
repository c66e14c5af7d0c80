"""Random arrays of q4_k, q5_k and q6_k, which `quantize` cannot make."""

import numpy as np

import cuquant as cq
from cuquant.core.arrays import FLOAT16, FLOAT32, UINT8
from cuquant.core.formats import FORMATS, K_HEADER_BYTES, Scheme

K_QUANTS = [name for name, format in FORMATS.items() if format.is_k_quant]


def random_k_quant(rng, format, shape, size=0.05, exact_terms=True):
    """Its values are about `size`.

    A GEMM rounds a group's scale and the value of its middle code to 16 bits. With `exact_terms`,
    those of q4_k and q5_k lose nothing, so that each weight's error is relative to itself, as it is
    in other formats.
    """
    specs, bits = Scheme(format, 256).parts(shape, None, FLOAT32), FORMATS[format].element.bits
    data, headers = (rng.integers(0, 256, spec.shape, UINT8) for spec in specs[:2])
    blocks = headers.reshape(-1, K_HEADER_BYTES)
    d = size / 2 ** (bits + 4) * np.exp2(rng.uniform(-1, 1, (len(blocks), 2)))
    d = np.clip(d, 2.0**-24, 1.0)
    if bits < 6:
        blocks &= 63
        d = np.exp2(np.rint(np.log2(d[:, :1]))) if exact_terms else d
        d = d * [1, 2 ** (bits - 1)]
    blocks[:, :4] = (d * rng.choice([-1, 1], (len(blocks), 1))).astype(FLOAT16).view(UINT8)
    return cq.QuantizedArray(data, headers, format)
