"""Writes a source model's tensors, however they were changed, as a new model in some layout."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert import companions, shards
from cuquant.checkpoints.convert.writers import compressed_tensors, native
from cuquant.checkpoints.convert.writers.writer import Writer
from cuquant.checkpoints.files import folders, staging
from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.checkpoints.layouts.compressed_tensors.tensors import LAYOUT as COMPRESSED_TENSORS
from cuquant.checkpoints.model import configs

WRITERS: dict[str, Callable[[Checkpoint, str | None], Writer]] = {
    native.LAYOUT: native.Writer,
    COMPRESSED_TENSORS: compressed_tensors.Writer,
}


def is_file(target: Path) -> bool:
    return target.suffix == ".safetensors"


def check_target(source: Checkpoint, target: Path, layout: str) -> None:
    if is_file(target) and layout != native.LAYOUT:
        raise ValueError(f"{layout} keeps its settings in config.json, so it needs a folder")
    if not target.exists():
        return
    if any(map(target.samefile, (source.path, *source.shards))):
        raise ValueError(f"{target} is the source, which is never overwritten")
    staging.check_vacant(target, may_be_empty_folder=not is_file(target))


def write_model(
    source: Checkpoint, target: Path, writer: Writer, tensors: Iterable[tuple[Entry, Tensor]]
) -> list[str]:
    """Make `target`, which `check_target` passed, and name what of the source it leaves out.

    `tensors` are taken one at a time. A new shard starts where their source shard changes.
    """
    folders.warn_of_other_format(target, "a folder of safetensors")
    target.parent.mkdir(parents=True, exist_ok=True)
    staging.check_vacant(target, may_be_empty_folder=not is_file(target))  # time may have passed
    with staging.creating(target) as draft:
        left_out = _write_tensors(source, draft, writer, tensors)
        if not is_file(target):
            _write_config(source, draft, writer.quantization_config())
        if is_file(target) or not source.folder:
            return left_out + [f"{file.name} (other weights)" for file in source.left_out]
        converted = [*source.shards, *filter(None, [source.index])]
        return left_out + companions.copy_companions(source.folder, draft, converted)


def _write_config(source: Checkpoint, folder: Path, quantization: dict[str, Any] | None) -> None:
    """A model that had no config gets one only if its tensors cannot be read without."""
    is_needed = quantization and quantization["quant_method"] == COMPRESSED_TENSORS
    if is_needed or (source.folder and source.config):
        config = configs.without_quantization(source.config)
        if quantization:
            config["quantization_config"] = quantization
        shards.write_json(folder / folders.CONFIG, config)


def _write_tensors(
    source: Checkpoint, path: Path, writer: Writer, tensors: Iterable[tuple[Entry, Tensor]]
) -> list[str]:
    if is_file(path):
        files = shards.FileWriter(path)
    else:
        is_named = source.folder and source.shards[0].suffix == ".safetensors"
        stem = folders.shard_stem(source.shards[0]) if is_named else "model"
        index = folders.read_json(source.index).get("metadata") if source.index else None
        files = shards.FolderWriter(path, stem, index if isinstance(index, dict) else {})

    left_out = [] if source.metadata else ["GGUF's metadata and tokenizer"]
    shard = None
    for entry, tensor in tensors:
        if entry.first.file.path != shard:
            shard = entry.first.file.path
            kept, stale = companions.split_metadata(source.metadata.get(shard, {}))
            files.start_shard(kept | writer.metadata)
            left_out += [f"the metadata {key} (of the old quantization)" for key in stale]
        files.add(writer.store(entry, tensor))
        del tensor  # before the next one is made
    files.finish()
    return list(dict.fromkeys(left_out))
