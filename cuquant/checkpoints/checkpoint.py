"""The lazy mapping that `load` returns."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from cuquant.checkpoints.files import folders, safetensors_file
from cuquant.checkpoints.files.stored import Entry, File, Stored, Tensor
from cuquant.checkpoints.layouts import native, registry
from cuquant.checkpoints.layouts.settings import Settings
from cuquant.checkpoints.model import configs
from cuquant.checkpoints.model.orientation import Orientation


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name, each read from its file when it is looked up.

    Users get only the mapping. The attributes are for the code that converts and loads models.
    """

    def __init__(self, path: Path, is_mapped: bool = False) -> None:
        self.path = path.expanduser()
        self.shards, weight_map, self.index = folders.find_shards(self.path)
        self.left_out = folders.left_out(self.path, self.shards)
        self.folder = folders.model_folder(self.path)
        self.config: dict[str, Any] = {}
        self.settings = Settings()
        self._read_config()
        self.metadata: dict[Path, dict[str, str]] = {}  # of each safetensors shard
        self.gguf_metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}

        files = [File(shard, is_mapped) for shard in self.shards]
        if gguf := [file for file in files if folders.file_kind(file.path) == "gguf"]:
            from cuquant.checkpoints.files import gguf_file

            entries, self.gguf_metadata = gguf_file.read(gguf)
            self._add(entries)
        self._read_safetensors([file for file in files if file not in gguf], weight_map)
        self._check_complete(weight_map)
        self.entries = dict(sorted(self.entries.items()))

    def _read_config(self) -> None:
        if self.folder:
            self.config = configs.read_config(self.folder)
            self.settings = configs.read_settings(self.folder, self.config)
        elif configs.has_config(self.path.parent) and folders.is_shard_of_its_folder(self.path):
            try:
                self.config = configs.read_config(self.path.parent)
                self.settings = configs.read_settings(self.path.parent, self.config)
            except ValueError as error:  # the file was asked for, so its plain tensors still load
                self.settings = Settings(objection=str(error))

    def _read_safetensors(self, files: list[File], index: Mapping[str, str]) -> None:
        # Other libraries may cut a weight's parts over two shards, so those are joined last.
        loose: dict[str, Stored] = {}
        own_files = set()
        headers = {file: safetensors_file.read_header(file) for file in files}
        in_all_shards = {
            key: each for stored, _ in headers.values() for key, each in stored.items()
        }
        for file, (stored, metadata) in headers.items():
            self.metadata[file.path] = metadata
            if native.VERSION_KEY in metadata:
                own_files.add(file)
            self._add(native.entries(file, stored, metadata, in_all_shards))
        taken = {(part.file, key) for e in self.entries.values() for key, part in e.parts.items()}
        for file, (stored, _) in headers.items():
            for key, tensor in stored.items():
                if (file, key) not in taken and index.get(key, file.path.name) == file.path.name:
                    _check_unique(key, tensor, loose.get(key))
                    loose[key] = tensor
        configs.read_headers(self.metadata, loose, self.settings)
        self._add(registry.entries(loose, self.settings, own_files))

    def _add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            earlier = self.entries.get(entry.name)
            _check_unique(entry.name, entry.first, earlier and earlier.first)
            self.entries[entry.name] = entry

    def _check_complete(self, index: Mapping[str, str]) -> None:
        found = {key for entry in self.entries.values() for key in entry.parts}
        for key, shard in index.items():
            if key not in found:
                raise ValueError(f"the index of {self.path} puts {key} in {shard}, which lacks it")

    @cached_property
    def orientation(self) -> Orientation:
        return Orientation(self.entries, self.config, self.metadata.values())

    def __getitem__(self, name: str) -> Tensor:
        return self.entries[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<checkpoint {str(self.path)!r}, {len(self)} tensors>"


def _check_unique(name: str, tensor: Stored, earlier: Stored | None) -> None:
    if earlier is not None:
        places = " and ".join(sorted({str(each.file.path) for each in (tensor, earlier)}))
        raise ValueError(f"{name} is stored twice, in {places}")
