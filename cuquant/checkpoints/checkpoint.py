"""The lazy mapping that `load` returns."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cuquant.checkpoints import folders, layouts, native, safetensors_file
from cuquant.checkpoints.stored import Entry, File, Stored, Tensor


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name, each read from its file when it is looked up."""

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser()
        self._shards, index = folders.find_shards(self._path)
        self._folder = folders.model_folder(self._path)
        self._config: dict[str, Any] = {}
        if self._folder and (self._folder / folders.CONFIG).exists():
            self._config = folders.read_json(self._folder / folders.CONFIG)
        self._metadata: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}

        # Other libraries may cut a weight's parts over two shards, so those are joined last.
        loose: dict[str, Stored] = {}
        open_file = safetensors_file.opener()
        for shard in self._shards:
            if folders.file_kind(shard) == "gguf":
                from cuquant.checkpoints import gguf_file

                self._add(gguf_file.read_entries(File(shard)))
                continue
            file = File(shard)
            stored, metadata = safetensors_file.read_header(file, open_file)
            self._metadata |= metadata
            own = list(native.entries(file, stored, metadata))
            self._add(own)
            taken = {key for entry in own for key in entry.parts}
            for key, tensor in stored.items():
                if key not in taken and index.get(key, shard.name) == shard.name:
                    _check_unique(key, tensor, loose.get(key))
                    loose[key] = tensor
        self._add(layouts.entries(loose, self._config))
        self._check_complete(index)
        self._entries = dict(sorted(self._entries.items()))

    def _add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            earlier = self._entries.get(entry.name)
            _check_unique(entry.name, entry.first, earlier and earlier.first)
            self._entries[entry.name] = entry

    def _check_complete(self, index: Mapping[str, str]) -> None:
        found = {key for entry in self._entries.values() for key in entry.parts}
        for key, shard in index.items():
            if key not in found:
                raise ValueError(f"the index of {self._path} puts {key} in {shard}, which lacks it")

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        try:
            return entry.read()
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {name} from {entry.first.file.path}: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<checkpoint {str(self._path)!r}, {len(self)} tensors>"


def _check_unique(name: str, tensor: Stored, earlier: Stored | None) -> None:
    if earlier is not None:
        places = " and ".join(sorted({str(each.file.path) for each in (tensor, earlier)}))
        raise ValueError(f"{name} is stored twice, in {places}")
