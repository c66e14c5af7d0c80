"""Hands each config and each stored tensor to the layout that reads it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from cuquant.checkpoints.files.stored import Entry, File, Parts, refusal
from cuquant.checkpoints.layouts import (
    auto_round,
    awq,
    bitsandbytes,
    comfyui,
    deepseek,
    gpt_oss,
    gptq,
    modelopt,
    native,
    scaled,
    unknown,
)
from cuquant.checkpoints.layouts.compressed_tensors import config as compressed_config
from cuquant.checkpoints.layouts.compressed_tensors import tensors as compressed_tensors
from cuquant.checkpoints.layouts.settings import Settings

# By a config's quant_method.
METHODS: dict[str, Callable[[Mapping[str, Any], Settings], None]] = {
    auto_round.METHOD: auto_round.understand,
    "awq": awq.understand,
    "bitsandbytes": bitsandbytes.understand,
    compressed_tensors.LAYOUT: compressed_config.understand,
    native.LAYOUT: native.understand,
    **dict.fromkeys(deepseek.METHODS, deepseek.understand),
    "gptq": gptq.understand,
    "modelopt": modelopt.understand,
    "mxfp4": gpt_oss.understand,
}
# The first to claim a tensor has it.
FINDERS = (
    *(comfyui.find, bitsandbytes.find, gpt_oss.find, gptq.find, awq.find, unknown.find),
    *(compressed_tensors.find, modelopt.find, deepseek.find, scaled.find),
)


def entries(stored: Parts, settings: Settings, own_files: Collection[File]) -> Iterator[Entry]:
    """Every stored tensor, in exactly one entry. `save` wrote `own_files`."""
    left, claimed = dict(stored), []
    for find in FINDERS:
        for key in stored:
            if key in left and (entry := find(key, left, settings)):
                claimed.append(entry)
                for part in entry.parts:
                    del left[part]
    for entry in unknown.account_for(claimed, left, settings, own_files):
        if entry.layout and settings.objection:
            entry = entry._replace(read=refusal(settings.objection))
        yield entry
