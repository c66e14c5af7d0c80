"""Reads a GGUF model, through the gguf package."""

from functools import partial
from typing import Any

import numpy as np

from cuquant.checkpoints.files.stored import Entry, File, Stored, refusal
from cuquant.core.arrays import BFLOAT16, Spec

try:
    import gguf
except ImportError as error:
    raise ImportError("cuquant needs the gguf package to read GGUF: pip install gguf") from error

from cuquant.checkpoints.files import gguf_blocks

UNUSED_TABLES = ("tokenizer.ggml.merges", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")


class _UnknownType(Exception):
    pass


class _Reader(gguf.GGUFReader):
    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        for field in fields:
            if (kind := int(field.parts[-2][0])) not in gguf.GGML_QUANT_SIZES:
                raise _UnknownType(f"{field.name} in an unknown type, {kind}")
        super()._build_tensors(start, fields)

    def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
        # Left to itself, the package reads empty arrays past the end for as long as a count says.
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it ends too soon")
        return super()._get(offset, dtype, count, *args, **kwargs)


def read(files: list[File]) -> tuple[list[Entry], dict[str, Any]]:
    """The tensors of a model's shards, and the metadata, which the first holds."""
    readers = {file: _open(file) for file in files}
    tensors = [(file, tensor) for file, reader in readers.items() for tensor in reader.tensors]
    names = {tensor.name for _, tensor in tensors}  # a scale may lie in another shard
    fields = readers[files[0]].fields.items()
    metadata = {key: _value(field) for key, field in fields if key not in UNUSED_TABLES}
    return [_entry(file, tensor, names) for file, tensor in tensors], metadata


def _value(field: Any) -> Any:
    def item(part: np.ndarray) -> Any:
        if field.types[-1] == gguf.GGUFValueType.STRING:
            return part.tobytes().decode(errors="replace")
        # By way of its shortest decimal, a float32's 1e-05 is the 1e-05 that was meant.
        return float(str(part[0])) if part.dtype.kind == "f" else part[0].item()

    items = [item(field.parts[index]) for index in field.data]
    return items if field.types[0] == gguf.GGUFValueType.ARRAY else items[0]


def _open(file: File) -> _Reader:
    try:
        reader = _Reader(file.path)
    except _UnknownType as error:
        raise ValueError(f"{file.path} has {error}; a newer gguf package may know it") from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{file.path} is cut off, damaged or too new ({error})") from None
    if reader.byte_order != "I":
        raise ValueError(f"{file.path} is big-endian; gguf-convert-endian converts it")
    return reader


def _entry(file: File, tensor: Any, names: set[str]) -> Entry:
    name, kind = tensor.name, tensor.tensor_type
    spec = Spec(tensor.data.shape, np.dtype(tensor.data.dtype.name))
    if kind.name == "BF16":
        spec = Spec(tuple(reversed(tensor.shape.tolist())), BFLOAT16)
    raw = Stored(file, *spec, spec.nbytes, partial(file.read, tensor.data_offset, spec))
    parts, layout = {name: raw}, f"GGUF {kind.name}"
    if spec.dtype != np.uint8:
        return Entry(name, parts, raw.read)
    if name.endswith(".weight") and (scale := name.removesuffix("weight") + "scale") in names:
        return Entry(name, parts, refusal(f"{scale} scales it again, in an unknown layout"), layout)
    shape = tuple(reversed(tensor.shape.tolist()))
    if kind.name in gguf_blocks.TYPES:
        unpack = partial(gguf_blocks.as_quantized, kind=kind)
        row = partial(np.zeros, spec.shape[-1], np.uint8)
        return Entry(name, parts, lambda: unpack(raw.read()), layout, shape, lambda: unpack(row()))
    return Entry(name, parts, partial(_decoded, raw, kind), layout, shape)


def _decoded(raw: Stored, kind: Any) -> np.ndarray:
    try:
        return gguf.dequantize(raw.read(), kind)
    except NotImplementedError:
        raise ValueError(f"the gguf package cannot decode its type, {kind.name}") from None
