"""The time of calibration on a GPU: of one weight, and of one layer of Llama 3 8B."""

from functools import partial

import cupy
import torch
import transformers

import cuquant as cq
from bench.models import seconds
from cuquant.nn.calibration.model import Calibration
from cuquant.nn.layers import choose_layers
from cuquant.ops.calibration import CALIBRATED_FORMATS

ROWS, WIDTH = 14336, 4096
SAMPLES, LENGTH = 128, 2048


def time_weights() -> None:
    weight = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(2 * WIDTH, WIDTH, device="cuda").cumsum(dim=1)
    for format in CALIBRATED_FORMATS:
        calibrate = partial(cq.quantize_calibrated, weight, x.T @ x, format)
        best = seconds(calibrate, rounds=2)
        print(f"{format} of {ROWS} x {WIDTH}: {best:.2f} s", flush=True)


def time_layer() -> None:
    """The first of two layers is timed, since the last one need not pass its outputs on."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": ROWS, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=1024, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        samples = torch.randint(config.vocab_size, (SAMPLES, 1, LENGTH)).unbind()
    calibration = Calibration(model, choose_layers(model, ["layers.0"]), cq.Quantizer("nvfp4"))
    elapsed = seconds(partial(calibration.run, samples), rounds=1)
    peak = torch.cuda.max_memory_allocated() + cupy.get_default_memory_pool().total_bytes()
    print(f"a layer on {SAMPLES} x {LENGTH} tokens: {elapsed:.1f} s, {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    time_weights()
    time_layer()
