"""Makes a GGUF file look like the checkpoint of the transformers model that it was converted from.

The keys and names are those of transformers' own reader. That one skips what it does not know,
such as Llama 3's rotary scaling. Here each setting and tensor is applied, or refused by name.
"""

import copy
from typing import Any

import transformers

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.files.gguf_blocks import as_q5_0
from cuquant.checkpoints.files.stored import Entry
from cuquant.checkpoints.layouts.settings import Settings
from cuquant.nn.transformers.gguf_models.configs import config_values
from cuquant.nn.transformers.gguf_models.inventory import Inventory
from cuquant.nn.transformers.gguf_models.tensors import model_entries
from cuquant.nn.transformers.opening import read_config


def _compact(entry: Entry) -> Entry:
    """Q5_0 is most of a Q4_K_M file whose widths are no multiples of 256, so it is not widened."""
    if entry.layout != "GGUF Q5_0" or not (row := entry.sample_row):
        return entry
    read: Any = entry.read
    return entry._replace(read=lambda: as_q5_0(read()), sample_row=lambda: as_q5_0(row()))


def as_converted_from(checkpoint: Checkpoint) -> Checkpoint:
    """Its `config` is the file's own, whatever lies beside the file."""
    checkpoint = copy.copy(checkpoint)
    checkpoint.entries = {name: _compact(entry) for name, entry in checkpoint.entries.items()}
    inventory = Inventory(checkpoint)
    values = config_values(inventory)
    config, _ = read_config(values, trust_remote_code=False)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    original = copy.copy(checkpoint)
    original.entries = model_entries(inventory, model_class, config)
    original.config = values | {"architectures": [model_class.__name__]}
    original.folder, original.settings = None, Settings()
    return original
