"""Makes a GGUF file look like the checkpoint of the transformers model that it was converted from.

The keys and names are those of transformers' own reader. That one skips what it does not know,
such as Llama 3's rotary scaling. Here each setting and tensor is applied, or refused by name.
"""

import copy

import transformers

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.layouts.settings import Settings
from cuquant.nn.transformers.gguf_models.configs import config_values
from cuquant.nn.transformers.gguf_models.inventory import Inventory
from cuquant.nn.transformers.gguf_models.tensors import model_entries
from cuquant.nn.transformers.opening import read_config


def as_converted_from(checkpoint: Checkpoint) -> Checkpoint:
    """Its `config` is the file's own, whatever lies beside the file."""
    inventory = Inventory(checkpoint)
    values = config_values(inventory)
    config, _ = read_config(values, trust_remote_code=False)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    original = copy.copy(checkpoint)
    original.entries = model_entries(inventory, model_class, config)
    original.config = values | {"architectures": [model_class.__name__]}
    original.folder, original.settings = None, Settings()
    return original
