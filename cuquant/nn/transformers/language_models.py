"""A folder's language model and tokenizer, for the commands that run one on a text."""

from pathlib import Path
from typing import Any

import torch
import transformers

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.nn.text import read_windows
from cuquant.nn.transformers.loading import Packing
from cuquant.nn.transformers.opening import load_adapter_beside, open_model, read_config


def read_batches(source: Checkpoint, path: Path, samples: int, length: int) -> list[torch.Tensor]:
    """`read_windows`, with the model's own tokenizer and limits."""
    if samples < 1 or length < 2:
        raise ValueError(f"need --samples >= 1 and --length >= 2, not {samples} and {length}")
    config, _ = _describe(source)
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or length
    if length > longest > 0:
        raise ValueError(f"{source.path} takes {longest} tokens at most; lower --length {length}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.folder, config=config, trust_remote_code=False
    )
    batches = read_windows(path, tokenizer, samples, length)
    highest = max(int(batch.max()) for batch in batches)
    if highest >= getattr(config.get_text_config(), "vocab_size", highest + 1):
        raise ValueError(f"the tokenizer of {source.path} gives {highest}, past its vocabulary")
    return batches


def open_unpacked(source: Checkpoint, device: torch.device) -> Any:
    """On the host, in the dtype that suits `device`."""
    return _open(source, _dtype_on(source, device), None)


def open_to_measure(source: Checkpoint, device: torch.device) -> Any:
    """On `device`. In float32 it is unpacked, since a packed layer rounds its input to 16 bits."""
    dtype = _dtype_on(source, device)
    model = _open(source, dtype, None if dtype == torch.float32 else Packing(None, {}))
    load_adapter_beside(model, source.folder or source.path)
    return model.to(device)


def _dtype_on(source: Checkpoint, device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else _describe(source)[0].dtype or torch.float32


def _open(source: Checkpoint, dtype: torch.dtype, packing: Packing | None) -> Any:
    transformers.logging.disable_progress_bar()
    _, auto_class = _describe(source)
    try:
        return open_model(source, packing, auto_class, dtype=dtype, trust_remote_code=False).model
    except RuntimeError as error:
        raise ValueError(f"transformers cannot load {source.path}: {error}") from None


def _describe(source: Checkpoint) -> tuple[Any, Any]:
    """The config, and the auto class that predicts text with it."""
    if not source.folder or str(source.config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{source.path} is not the folder of a model that transformers knows")
    config, _ = read_config(source.folder, trust_remote_code=False)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return config, transformers.AutoModelForCausalLM
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and not config.is_encoder_decoder:
        return config, transformers.AutoModelForImageTextToText
    raise ValueError(f"{source.path} holds {config.model_type}, not a causal language model")
