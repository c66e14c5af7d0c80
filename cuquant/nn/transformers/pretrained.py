"""`from_pretrained`: a transformers model whose weights stay packed."""

from collections.abc import Sequence
from importlib.util import find_spec
from os import PathLike
from typing import Any

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.core.checks import blame
from cuquant.nn import fast_path
from cuquant.nn.layers import as_patterns, warn_of_unpacked
from cuquant.nn.packing import weight_quantizer
from cuquant.nn.transformers.fetching import find_model
from cuquant.quantized.quantizer import Quantizer

# These would have transformers read, quantize or shard the weights itself.
REFUSED_KEYWORDS = (
    *("quantization_config", "state_dict", "variant"),
    *("tp_plan", "tp_size", "distributed_config", "device_mesh"),
)


def from_pretrained(
    name_or_path: str | PathLike[str],
    *,
    format: str | Quantizer | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    gguf_file: str | PathLike[str] | None = None,
    auto_class: Any = None,
    quantize_inputs: str | Quantizer | None = None,
    batch_invariant: bool = False,
    cache_format: str | None = None,
    fused: bool = True,
    **kwargs: Any,
) -> Any:
    """Open a transformers model, with `Linear` and `Experts` for its packed weights.

    Weights go to their devices one at a time, and are never all expanded. Inputs stay in 16 bits
    unless `quantize_inputs` is given, whatever the checkpoint was served with.
    ``model.save_pretrained`` writes a folder that this opens again.

    Parameters
    ----------
    name_or_path : str or path
        A folder or a hub name, in any safetensors layout that `cuquant.load` reads; or a GGUF file.
    format : str or Quantizer, optional
        Packs the layers that the checkpoint leaves in 16 bits, chosen as `quantize_model` does.
    include, exclude : shell patterns
        `quantize_model`'s, for `format`. Weights that the checkpoint has packed stay packed.
    gguf_file : str or path, optional
        The GGUF file to open, within that folder or repository. Any shard stands for all.
    auto_class : optional
        An auto class or a model class. If left out, `AutoModelForCausalLM`, or the class that the
        model was saved as if it has no causal form, or was saved without its head. A task head
        that the checkpoint's own class lacks is initialized, as transformers does.
    quantize_inputs, batch_invariant
        For each `Linear` and `Experts`.
    cache_format : "int8", "fp8_e4m3" or "int4", optional
        Quantize the KV cache. A call for which the fast path cannot do so is an error.
    fused : bool
        Without gradients, run a known decoder on cuquant's fused calls, and `generate` on a CUDA
        graph. Anything else runs transformers' own code, and `describe` says which.
    **kwargs
        For transformers: `device_map`, `dtype`, `revision` and so on.

    Raises
    ------
    ValueError
        If a weight is missing, has no place or cannot be decoded. None but a new task head is
        left random.

    Warns
    -----
    UserWarning
        Once, with the layers that cannot be multiplied packed, and why. They hold their values.
    """
    if absent := [name for name in ("transformers", "accelerate") if not find_spec(name)]:
        advice = "pip install 'cuquant[transformers]'"
        raise ImportError(f"from_pretrained needs {' and '.join(absent)}: {advice}", name=absent[0])
    from cuquant.nn.transformers.loading import Packing
    from cuquant.nn.transformers.opening import load_adapter_beside, open_model

    if refused := [name for name in REFUSED_KEYWORDS if kwargs.get(name) is not None]:
        raise TypeError(f"from_pretrained: cuquant places the weights, so it takes no {refused[0]}")
    quantizer = None if format is None else weight_quantizer("from_pretrained", format, {})
    options = {"quantize_inputs": quantize_inputs, "batch_invariant": batch_invariant}
    patterns = as_patterns(include), as_patterns(exclude)
    if quantizer is None and any(patterns):
        raise TypeError(
            "from_pretrained: include and exclude choose what format packs, so give one"
        )
    wants_info = kwargs.pop("output_loading_info", False)
    with blame("from_pretrained"):
        checkpoint = Checkpoint(find_model(name_or_path, gguf_file, kwargs), is_mapped=True)
        if not checkpoint.folder:
            from cuquant.nn.transformers.gguf_models import as_converted_from

            checkpoint = as_converted_from(checkpoint)
        packing = Packing(quantizer, options, *patterns)
        model, info, unpacked = open_model(checkpoint, packing, auto_class, **kwargs)
        model.name_or_path = model.config.name_or_path = str(name_or_path)
        if checkpoint.folder:
            load_adapter_beside(model, checkpoint.folder)
        fast_path.check(model, cache_format, fused)
        fast_path.configure(model, cache_format, fused)
    warn_of_unpacked("from_pretrained holds these unpacked", unpacked)
    return (model, info) if wants_info else model
