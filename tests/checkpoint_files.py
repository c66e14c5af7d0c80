"""Writes the checkpoints that the tests of files and commands read."""

import json

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import cuquant as cq
from tests.helpers import normal

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
EXPERTS = "model.layers.0.mlp.experts."
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


def write(path, tensors):
    save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, path)
    return path


def write_folder(folder, shards, config=None):
    folder.mkdir()
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write(folder / name, tensors)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    return folder


def write_gguf(path, tensors):
    """`tensors` maps each name to values and the name of the type to store them in."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, (values, type_name) in tensors.items():
        kind = gguf.GGMLQuantizationType[type_name]
        stored = values if values.dtype == np.uint8 else gguf.quantize(values, kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gpt_oss_experts():
    """Packed tensors as gpt-oss stores them, and the weights, ``[E, N, K]``. `down` is square."""
    weights = {
        EXPERTS + "gate_up_proj": cq.quantize(normal((3, 128, 64), seed=1), "mxfp4"),
        EXPERTS + "down_proj": cq.quantize(normal((3, 64, 64), seed=2), "mxfp4"),
    }
    stored = {}
    for name, q in weights.items():
        stored[name + "_blocks"] = q.data.reshape(*q.scales.shape, 16)
        stored[name + "_scales"] = q.scales
        stored[name + "_bias"] = normal(q.shape[:2])
    return stored, weights
