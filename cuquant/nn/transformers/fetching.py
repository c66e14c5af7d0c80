"""Finds the model that `from_pretrained` is asked for, and downloads it if it is on the hub."""

import glob
from os import PathLike
from pathlib import Path
from typing import Any

from cuquant.checkpoints.files import folders

HUB_KEYWORDS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


def find_model(
    name_or_path: str | PathLike[str], gguf_file: str | PathLike[str] | None, kwargs: dict[str, Any]
) -> Path:
    """A folder with a config, or a GGUF file. Takes the hub's keywords out of `kwargs`."""
    hub = {name: kwargs.pop(name) for name in HUB_KEYWORDS if name in kwargs}
    subfolder, root = Path(kwargs.pop("subfolder", None) or ""), Path(name_or_path).expanduser()
    if gguf_file is None and (root.is_file() or (_is_gguf(root) and not root.exists())):
        return _gguf_file(root)
    if gguf_file is not None and Path(gguf_file).is_absolute():
        return _gguf_file(Path(gguf_file))
    is_hub_name = isinstance(name_or_path, str) and not name_or_path.startswith(("/", ".", "~"))
    if is_hub_name and not root.exists():
        from huggingface_hub import snapshot_download

        root = Path(snapshot_download(name_or_path, **_patterns(subfolder, gguf_file), **hub))
    folder = root / subfolder
    if gguf_file is not None:
        return _gguf_file(folder / gguf_file)
    if folder.is_dir() and any(map(_is_gguf, folders.visible_files(folder))):
        first = folders.find_shards(folder).paths[0]
        if _is_gguf(first):
            return _gguf_file(first)
    if not (folder / folders.CONFIG).is_file():
        raise FileNotFoundError(
            f"from_pretrained: {folder} is not a folder with a {folders.CONFIG}; for a GGUF "
            "model, name its file as gguf_file"
        )
    return folder


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _gguf_file(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"from_pretrained: there is no file {path}")
    if folders.file_kind(path) != "gguf":
        raise ValueError(f"{path} is no GGUF file; a safetensors model is opened by its folder")
    return path


def _patterns(subfolder: Path, gguf_file: str | PathLike[str] | None) -> dict[str, list[str]]:
    """A repository may hold the model in several layouts or types, and only one is fetched."""
    if gguf_file is not None:
        path = Path(glob.escape(subfolder.joinpath(gguf_file).as_posix()))
        if shard := folders.SHARD_NAME.fullmatch(path.name):
            path = path.with_name(shard.expand(r"\g<stem>-?????-of-\g<count>\g<suffix>"))
        return {"allow_patterns": [path.as_posix()]}
    wanted, copies = ("*.json", "*.safetensors", "*.py"), ("*/*", "consolidated*")
    return {
        "allow_patterns": [(subfolder / pattern).as_posix() for pattern in wanted],
        "ignore_patterns": [(subfolder / pattern).as_posix() for pattern in copies],
    }
