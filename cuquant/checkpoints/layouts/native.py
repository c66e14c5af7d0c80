"""cuquant's own layout: each part is an ordinary tensor, and a record says how they join.

A record is JSON. It is kept in the file's metadata, or as a small tensor under the name of the
weight that it describes, or both. The tensor survives any writer of state dicts, and its shape
makes other loaders raise, where they would leave a missing weight random.
"""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from cuquant.checkpoints.files.folders import json_object
from cuquant.checkpoints.files.safetensors_file import DTYPES, METADATA
from cuquant.checkpoints.files.stored import Entry, File, Parts, Stored, present, refusal
from cuquant.checkpoints.layouts import act_order
from cuquant.checkpoints.layouts.settings import Settings, claim
from cuquant.core.arrays import INT32, UINT8
from cuquant.core.formats import FORMATS
from cuquant.interop import as_array, to_host
from cuquant.quantized.array import PART_NAMES, QuantizedArray

LAYOUT = "cuquant"
ACTIVATIONS = "activations"  # in the config: another tool's settings for them, carried along
# Version 2 adds int4, with its zero points. Version 3 adds records that are tensors, and GGUF's
# formats. Version 4 adds act-order weights. A file has the oldest version that can hold it.
VERSIONS = ("1", "2", "3", "4")
COLUMNS = "columns"  # the further part of an act-order weight: see `act_order.Sorted`
VERSION_KEY, RECORDS_KEY = "cuquant_version", "cuquant_tensors"
FIELDS = ("format", "block", "axis", "shape", "dtype")
RECORD_START = b'{"cuquant_version": '
MAX_RECORD_BYTES = 4096  # longer tensors are not read to see whether they are records


def flatten(tensors: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of a file that holds `tensors`."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: tensors must map names to arrays, not be {type(tensors).__name__}")
    arrays, records, version = {}, {}, "1"
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"save: each name must be a string, not {name!r}")
        if name == METADATA:
            raise ValueError(f"save: safetensors reserves the name {name!r}")
        if not isinstance(tensor, QuantizedArray):
            arrays[name] = _on_host(name, tensor)
            continue
        keys = {}
        for part, array in zip(PART_NAMES, tensor.parts, strict=True):
            if array is not None:
                keys[part] = f"{name}.{part}"
                while keys[part] in tensors:
                    keys[part] += "_"
                arrays[keys[part]] = _on_host(name, array)
        records[name] = record(tensor, keys)
        version = max(version, _first_version_with(tensor.format))
        if module := module_of(name):  # so a model's loader will look for a weight there
            own = {part: key.removeprefix(module) for part, key in keys.items()}
            arrays[name], version = encode_record(record(tensor, own)), "3"
    return arrays, {VERSION_KEY: version, RECORDS_KEY: json.dumps(records)}


def _first_version_with(format: str) -> str:
    if FORMATS[format].is_k_quant:
        return "3"
    return "2" if format == "int4" else "1"


def record(q: QuantizedArray, keys: Mapping[str, str]) -> dict[str, Any]:
    """How `q` is put together from the tensors that `keys` names for its parts."""
    fields = {field: getattr(q, field) for field in FIELDS}
    return {**fields, "dtype": q.dtype.name, "parts": keys}


def encode_record(recorded: Mapping[str, Any]) -> np.ndarray:
    """A record as a tensor. It names parts within their module, which may then be renamed."""
    version = "4" if COLUMNS in recorded["parts"] else "3"
    text = json.dumps({VERSION_KEY: version, **recorded})
    return np.frombuffer(bytearray(text, "ascii"), UINT8)


def may_be_record(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 and len(RECORD_START) < shape[0] <= MAX_RECORD_BYTES


def decode_record(array: np.ndarray, name: str) -> dict[str, Any] | None:
    """None if the bytes are not a record."""
    if not (text := array.tobytes()).startswith(RECORD_START):
        return None
    what = f"the record of {name}"
    recorded = json_object(text, what)
    _check_version(recorded[VERSION_KEY], name)
    keys = recorded.get("parts")
    has_parts = isinstance(keys, dict) and all(isinstance(key, str) for key in keys.values())
    has_fields = recorded.keys() >= set(FIELDS) and isinstance(recorded["shape"], list)
    if not (has_fields and has_parts and "data" in recorded["parts"]):
        raise ValueError(f"{what} is damaged")
    return recorded


def module_of(name: str) -> str:
    """`a.b.`, of `a.b.weight`."""
    return name[: name.rfind(".") + 1]


def _check_version(version: Any, what: object) -> None:
    if version not in VERSIONS:
        raise ValueError(
            f"{what} is in version {version} of cuquant's format, and this "
            f"cuquant reads up to version {VERSIONS[-1]}; upgrade it"
        )


def _on_host(name: str, value: Any) -> np.ndarray:
    array = to_host(as_array("save", repr(name), value))
    if array.dtype.name not in {dtype.name for dtype in DTYPES.values()}:
        raise TypeError(f"save: {name!r} is {array.dtype}, which safetensors cannot hold")
    return array


def understand(config: Mapping[str, Any], settings: Settings) -> None:
    claim(config, ["formats", ACTIVATIONS])


def entries(
    file: File, stored: Parts, metadata: Mapping[str, str], in_all_shards: Parts
) -> Iterator[Entry]:
    """The weights that `file` has the record of. A writer may cut a weight's parts over shards."""
    listed = {}
    if VERSION_KEY in metadata:
        listed = {each.name: each for each in _in_metadata(file, stored, metadata, in_all_shards)}
    parts = {key for entry in listed.values() for key in entry.parts}
    for name, tensor in stored.items():
        if name in parts or tensor.dtype != UINT8 or not may_be_record(tensor.shape):
            continue
        if not (recorded := decode_record(tensor.read(), f"{name} in {file.path}")):
            continue
        if entry := listed.pop(name, None):
            yield entry._replace(parts={**entry.parts, name: tensor})
        else:
            yield _recorded(name, tensor, recorded, in_all_shards)
    yield from listed.values()


def _recorded(name: str, tensor: Stored, recorded: Mapping[str, Any], stored: Parts) -> Entry:
    keys = {"data": recorded["parts"]["data"], **recorded["parts"]}
    keys = {part: module_of(name) + key for part, key in keys.items()}
    parts = {**present(stored, *keys.values()), name: tensor}
    read: Any = _reader(keys, parts, {field: recorded[field] for field in FIELDS})
    if missing := [key for key in keys.values() if key not in parts]:
        read = refusal(f"its part {missing[0]} is missing")
    return Entry(name, parts, read, LAYOUT, tuple(recorded["shape"]))


def _in_metadata(
    file: File, stored: Parts, metadata: Mapping[str, str], in_all_shards: Parts
) -> Iterator[Entry]:
    """Those whose codes are in `file`: version 0.2 gave each shard the records of all."""
    _check_version(metadata[VERSION_KEY], file.path)
    what = f"the metadata of {file.path}"
    for name, recorded in json_object(metadata.get(RECORDS_KEY, ""), what).items():
        try:
            keys = {"data": recorded["parts"]["data"], **recorded["parts"]}
            if keys["data"] not in stored and keys["data"] in in_all_shards:
                continue
            parts = {key: stored.get(key) or in_all_shards[key] for key in keys.values()}
            fields = {field: recorded[field] for field in FIELDS}
            shape = tuple(fields["shape"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"{what} is damaged at {name!r} ({error!r})") from None
        yield Entry(name, parts, _reader(keys, parts, fields), LAYOUT, shape)


def _reader(keys: Mapping[str, str], parts: Parts, fields: Mapping[str, Any]) -> act_order.Reader:
    return act_order.Reader(partial(_read, keys, parts, fields))


def _read(keys: Mapping[str, str], parts: Parts, fields: Mapping[str, Any]) -> act_order.Sorted:
    arrays: dict[str, Any] = {part: parts[key].read() for part, key in keys.items()}
    columns = arrays.pop(COLUMNS, None)
    q = QuantizedArray(**arrays, **fields)
    if columns is not None:
        in_order = np.arange(q.shape[q.axis])
        if columns.dtype != INT32 or not np.array_equal(np.sort(columns, axis=None), in_order):
            raise ValueError(f"its columns are no permutation of {len(in_order)}, in int32")
    return act_order.Sorted(q, columns)
