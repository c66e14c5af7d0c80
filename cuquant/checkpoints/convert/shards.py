"""Writes tensors as one file, or as shards with their index."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuquant.checkpoints.files import folders
from cuquant.checkpoints.files.safetensors_file import write_safetensors
from cuquant.checkpoints.files.stored import Tensor
from cuquant.checkpoints.layouts import native

MOST_SHARD_BYTES = 5 * 10**9  # a shard is held in memory until it is written


class FileWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._metadata: dict[str, str] = {}
        self._pending: dict[str, Tensor] = {}

    def start_shard(self, metadata: Mapping[str, str]) -> None:
        self._metadata |= metadata

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        self._pending |= tensors

    def finish(self) -> None:
        self._write(self._path)

    def _write(self, path: Path) -> dict[str, int]:
        """Write what is pending, and return the size of each stored tensor."""
        arrays, metadata = native.flatten(self._pending)
        write_safetensors(path, arrays, {**metadata, **self._metadata})
        self._pending = {}
        return {key: array.nbytes for key, array in arrays.items()}


class FolderWriter(FileWriter):
    """Writes shards named after `stem` and, if there are several, their index."""

    def __init__(self, path: Path, stem: str, index_metadata: Mapping[str, Any]) -> None:
        super().__init__(path)
        self._stem, self._index_metadata = stem, index_metadata
        self._shards: list[dict[str, int]] = []
        self._pending_bytes = 0
        path.mkdir()

    def start_shard(self, metadata: Mapping[str, str]) -> None:
        self._end_shard()
        self._metadata = dict(metadata)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending_bytes + nbytes > MOST_SHARD_BYTES:
            self._end_shard()
        super().add(tensors)
        self._pending_bytes += nbytes

    def _end_shard(self) -> None:
        if self._pending:
            self._shards.append(self._write(self._path / f".{len(self._shards)}"))
            self._pending_bytes = 0

    def finish(self) -> None:
        self._end_shard()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for index, sizes in enumerate(self._shards):
            numbers = f"-{index + 1:05}-of-{count:05}" if count > 1 else ""
            name = f"{self._stem}{numbers}.safetensors"
            (self._path / f".{index}").rename(self._path / name)
            weight_map |= dict.fromkeys(sizes, name)
        if count > 1:
            total = sum(sum(sizes.values()) for sizes in self._shards)
            metadata = {**self._index_metadata, "total_size": total}
            contents = {"metadata": metadata, "weight_map": weight_map}
            write_json(self._path / (self._stem + folders.INDEX_SUFFIX), contents)


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")
