"""A GGUF model's rotary settings, as transformers' `rope_parameters`."""

from typing import Any

import numpy as np

from cuquant.nn.transformers.gguf_models.inventory import Inventory

USUAL_BASE = 10000.0
ORIGINAL_LENGTH = "rope.scaling.original_context_length"
# A file has Llama 3's scaling only as its effect on each frequency. All its models share these.
LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read_rope(file: Inventory, width: int) -> dict[str, Any]:
    """`width` is the count of a head's values that rotate."""
    base = float(file.number("rope.freq_base", USUAL_BASE))
    file.settings.pop("rope.scaling.finetuned", None)  # a note on how it was trained
    return {"rope_theta": base, **_scaling(file, base, width)}


def _scaling(file: Inventory, base: float, width: int) -> dict[str, Any]:
    if "rope_freqs.weight" in file.tensors:
        return _llama_3(file, base, width)
    if "rope_factors_long.weight" in file.tensors:
        file.expect("rope.scaling.type", "longrope")
        return {
            "rope_type": "longrope",
            "long_factor": _divisors(file, "rope_factors_long.weight", width).tolist(),
            "short_factor": _divisors(file, "rope_factors_short.weight", width).tolist(),
            "attention_factor": float(file.number("rope.scaling.attn_factor", 1)),
            "original_max_position_embeddings": file.number(ORIGINAL_LENGTH),
        }
    kind = file.settings.pop("rope.scaling.type", "linear")
    factor = float(file.number("rope.scaling.factor", 0) or file.number("rope.scale_linear", 1))
    if kind == "yarn":
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": file.number(ORIGINAL_LENGTH),
            "beta_fast": float(file.number("rope.scaling.yarn_beta_fast", 32)),
            "beta_slow": float(file.number("rope.scaling.yarn_beta_slow", 1)),
        }
    if kind not in ("linear", "none"):
        raise file.refusal("rope.scaling.type", kind)
    file.number(ORIGINAL_LENGTH, None)  # which neither of these depends on
    is_scaled = kind == "linear" and factor != 1
    return {"rope_type": "linear", "factor": factor} if is_scaled else {"rope_type": "default"}


def _divisors(file: Inventory, name: str, width: int) -> np.ndarray:
    entry = file.tensor(name)
    if entry.shape != (width // 2,):
        raise ValueError(f"{name} is {list(entry.shape)}, and the model needs {[width // 2]}")
    return np.asarray(entry.load(), np.float64)


def _llama_3(file: Inventory, base: float, width: int) -> dict[str, Any]:
    divisors = _divisors(file, "rope_freqs.weight", width)
    factor, (low, high, length) = float(divisors[-1]), LLAMA_3.values()
    turns = length / (2 * np.pi) * base ** -(np.arange(0, width, 2) / width)
    unscaled_share = np.clip((turns - low) / (high - low), 0, 1)
    if not np.allclose(divisors * (unscaled_share + (1 - unscaled_share) / factor), 1, 1e-4):
        raise ValueError(f"rope_freqs.weight of {file.path} is another scaling than Llama 3's")
    return {"rope_type": "llama3", "factor": factor, **LLAMA_3}
