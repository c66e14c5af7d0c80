"""Quantize a checkpoint, or unpack one to bfloat16."""

import argparse
import math
from itertools import groupby
from pathlib import Path
from typing import Any

import cuquant as cq
from cuquant.checkpoints import folders
from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.staging import staged, staged_contents
from cuquant.checkpoints.stored import Entry, Tensor
from cuquant.cli import devices, gpt_oss, selection, text, writing
from cuquant.cli.weights import Tally, Weight
from cuquant.core.formats import FORMATS, Block

UNPACKED = "bfloat16"


def _block(value: str) -> Block:
    rows, is_tile, columns = value.partition("x")
    if is_tile:
        return int(rows), int(columns)
    return int(value) if value.isdigit() else value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a file or a model folder")
    parser.add_argument(
        "target", type=Path, metavar="TARGET", help="a new folder, or a new .safetensors file"
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=[*FORMATS, UNPACKED],
        metavar="NAME",
        help="one of %(choices)s",
    )
    parser.add_argument("--block", type=_block, help="tensor, row, a length, or a tile: 128x128")
    parser.add_argument("--scale-rule", metavar="RULE", help="such as floor for MX, mse for nvfp4")
    selection.add_arguments(parser)
    devices.add_argument(parser)


def run(args: argparse.Namespace) -> None:
    quantizer = None
    if args.format != UNPACKED:
        quantizer = cq.Quantizer(args.format, block=args.block, scale_rule=args.scale_rule)
    elif args.block or args.scale_rule:
        raise ValueError(f"--block and --scale-rule do not apply to {UNPACKED}")
    source = Checkpoint(args.source)
    target = args.target.expanduser().resolve()
    _check_target(source, target)
    chosen = selection.choose(source, args.include, args.exclude, unpacking=quantizer is None)
    xp, place = devices.choose(args.device)

    conversion = Conversion(source, {entry.name for entry in chosen}, quantizer, xp)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (staged_contents if target.is_dir() else staged)(target) as draft:
        conversion.write(draft)
    text.field("Ran on", place)
    _print_summary(conversion.tallies, source, args.target.expanduser(), args.format)
    if conversion.own_formats and source._config:
        text.field("Note", "cuquant.load reads this; convert it to bfloat16 for transformers")


def _is_file(target: Path) -> bool:
    return target.suffix == ".safetensors"


def _check_target(source: Checkpoint, target: Path) -> None:
    if not target.exists():
        return
    if any(map(target.samefile, (source._path, *source._shards))):
        raise ValueError(f"{target} is the source, which is never overwritten")
    if _is_file(target) or not target.is_dir() or any(target.iterdir()):
        raise ValueError(f"{target} already exists; remove it or choose another name")


class Conversion:
    """Turns the `chosen` tensors into the format of `quantizer`, or bfloat16 if that is None."""

    def __init__(
        self, source: Checkpoint, chosen: set[str], quantizer: cq.Quantizer | None, xp: Any
    ) -> None:
        self._source, self._chosen, self._quantizer, self._xp = source, chosen, quantizer, xp
        self._experts = gpt_oss.transformers_experts(source)
        self._in_gpt_oss_layout: set[str] = set()
        self.own_formats: set[str] = set()  # of what was written in cuquant's own layout
        self.tallies: dict[str, Tally] = {}

    def write(self, path: Path) -> None:
        source, metadata = self._source, gpt_oss.MARK if self._experts else {}
        if _is_file(path):
            writer = writing.FileWriter(path, metadata)
        else:
            is_named = source._folder and source._shards[0].suffix == ".safetensors"
            stem = folders.shard_stem(source._shards[0]) if is_named else "model"
            writer = writing.FolderWriter(path, metadata, stem)

        def shard_of(entry: Entry) -> Path:
            return entry.first.file.path

        entries = sorted(source._entries.values(), key=shard_of)
        with text.progress(sum(entry.nbytes for entry in entries)) as bar:
            for _, shard in groupby(entries, shard_of):
                for entry in shard:
                    writer.add(self._named(entry, self._convert(entry)))
                    bar.update(entry.nbytes)
                writer.end_shard()
        writer.finish()
        if source._folder and not _is_file(path):
            writing.copy_companions(source._folder, path)
            if source._config:
                writing.write_json(path / folders.CONFIG, self._config())

    def _convert(self, entry: Entry) -> Tensor:
        tensor, quantizer = self._source[entry.name], self._quantizer
        transposed = gpt_oss.is_transposed(entry, self._experts)
        if entry.name not in self._chosen:
            if transposed and isinstance(tensor, cq.QuantizedArray):
                raise ValueError(f"{entry.name} is packed transposed, and cannot be left alone")
            return tensor
        size = math.prod(tensor.shape)
        if quantizer and not size:
            return tensor
        if quantizer and _already_is(tensor, quantizer) and not transposed:
            self.tallies[entry.name] = Tally(size, tensor.nbytes)
            return tensor

        weight = Weight(entry.name, tensor, self._xp, transposed)
        converted, self.tallies[entry.name] = (
            weight.quantize(quantizer) if quantizer else weight.unpack(entry.name in self._experts)
        )
        return converted

    def _named(self, entry: Entry, tensor: Tensor) -> dict[str, Any]:
        if parts := gpt_oss.packed_parts(entry, tensor, self._experts):
            self._in_gpt_oss_layout.add(entry.name)
            return parts
        if isinstance(tensor, cq.QuantizedArray):
            self.own_formats.add(tensor.format)
        return {entry.name: tensor}

    def _config(self) -> dict[str, Any]:
        """The source's, with a quantization_config that is true of what was written."""
        config = _without_quantization(self._source._config)
        if self.own_formats:
            formats = sorted(self.own_formats)
            config["quantization_config"] = {"quant_method": "cuquant", "formats": formats}
        elif self._in_gpt_oss_layout:
            unpacked = self._experts - self._in_gpt_oss_layout
            config["quantization_config"] = gpt_oss.quantization_config(unpacked)
        return config


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def _already_is(tensor: Tensor, quantizer: cq.Quantizer) -> bool:
    """Whether quantizing again could only add error."""
    return isinstance(tensor, cq.QuantizedArray) and tensor._scheme == quantizer._recipe.scheme


def _print_summary(
    tallies: dict[str, Tally], source: Checkpoint, target: Path, format: str
) -> None:
    total = Tally.sum(tallies.values())
    converted, kept = text.count(len(tallies), "tensor"), len(source) - len(tallies)
    text.field("Converted", f"{converted} to {format}, {total.bits:.2f} bits a weight")
    text.field("Left alone", text.count(kept, "tensor"))

    shards = [target] if target.is_file() else target.glob("*.safetensors")
    before, after = (sum(file.stat().st_size for file in each) for each in (source._shards, shards))
    text.field("Size", f"{text.size(after)} in {target}, from {text.size(before)}")
    if not total.noise:
        text.field("Error", "none: every value is the source's")
        return
    error = math.sqrt(total.noise / total.signal)
    text.field("Error", f"{error:.2%} RMS, a signal-to-noise ratio of {total.decibels:.2f} dB")
    worst = min(tallies, key=lambda name: tallies[name].decibels)
    text.field("Worst", f"{tallies[worst].decibels:.2f} dB, {worst}")
