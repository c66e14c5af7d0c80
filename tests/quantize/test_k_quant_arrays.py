"""q4_k, q5_k and q6_k as arrays. tests/checkpoints holds them to the gguf package."""

import pickle

import numpy as np
import pytest
from safetensors import safe_open

import cuquant as cq
from cuquant.core.arrays import FLOAT32, UINT8
from tests.support.helpers import DTYPES, assert_same_bits
from tests.support.k_quants import K_QUANTS, random_k_quant

pytestmark = pytest.mark.parametrize("format", K_QUANTS)


def array_of(format, *shape):
    return random_k_quant(np.random.default_rng(0), format, shape, exact_terms=False)


def test_dequantize_and_embedding_have_the_host_s_bits(kernels, format):
    q, indices = array_of(format, 37, 768), np.array([[36, 0], [5, 5]])
    placed = kernels.put(q)
    for dtype in DTYPES:
        want = cq.dequantize(q, dtype)
        assert_same_bits(cq.dequantize(placed, dtype), want)
        assert_same_bits(cq.dequantize(placed.T, dtype), want.T)
        assert_same_bits(cq.embedding(kernels.put(indices), placed, dtype=dtype), want[indices])


def test_indexing_and_joining_keep_the_values(format):
    q = array_of(format, 3, 4, 768)
    values = cq.dequantize(q, FLOAT32)
    for key in (1, np.s_[:, ::-2], np.s_[..., 256:], np.s_[2, 1:, 256:512], [2, 0]):
        assert_same_bits(cq.dequantize(q[key], FLOAT32), values[key])
    for axis in range(3):
        joined = np.concatenate([q, q], axis)
        assert_same_bits(cq.dequantize(joined, FLOAT32), np.concatenate([values, values], axis))
    assert_same_bits(cq.dequantize(q.reshape(12, -1), FLOAT32), values.reshape(12, -1))
    assert q.elements().shape == q.shape
    with pytest.raises(ValueError, match=f"cut a scale block of {q.block}"):
        q[..., :16]


def test_saving_and_pickling(format, tmp_path):
    q = array_of(format, 3, 512)
    cq.save(tmp_path / "w.safetensors", {"w": q})
    assert safe_open(tmp_path / "w.safetensors", "np").metadata()["cuquant_version"] == "3"
    for again in (cq.load(tmp_path / "w.safetensors")["w"], pickle.loads(pickle.dumps(q))):
        assert again.format == format
        assert_same_bits(cq.dequantize(again, FLOAT32), cq.dequantize(q, FLOAT32))


def test_what_cannot_be_made_is_refused_by_name(format):
    q = array_of(format, 2, 256)
    with pytest.raises(ValueError, match=f"{format} can be read from GGUF files, but not made"):
        cq.quantize(np.ones((2, 256), FLOAT32), format)
    with pytest.raises(ValueError, match=f"needs a multiple of {q.block} values"):
        cq.QuantizedArray(q.data[:, :120], q.scales, format)
    with pytest.raises(ValueError, match="needs scales of"):
        cq.QuantizedArray(q.data, np.zeros((2, 1), UINT8), format)
