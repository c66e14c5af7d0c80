"""What training scripts ask of a quantized model, answered for a packed one."""

import warnings
from collections.abc import Callable
from typing import Any

from cuquant.core.arrays import Shape
from cuquant.nn.modules import Embedding
from cuquant.nn.packed import packed_modules


def task_head_shapes(model: Any) -> dict[str, Shape]:
    """Of the tensors that a model for a new task trains from nothing.

    A head over the vocabulary is never among them: a checkpoint without one is the wrong one.
    """
    if model.base_model is model or model.can_generate() or model.get_output_embeddings():
        return {}
    return {
        name: tuple(each.shape)
        for name, each in model.named_parameters()
        if not name.startswith(f"{model.base_model_prefix}.") or ".pooler." in name
    }


def count_values(
    original: Callable[..., int],
    model: Any,
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    """`num_parameters`, with a packed weight's values in place of its codes and scales."""
    count = original(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    modules, seen = packed_modules(model).values(), set()
    # A tied head counts as its embedding, so that comes first.
    for module in sorted(modules, key=lambda each: not isinstance(each, Embedding)):
        is_excluded = exclude_embeddings and isinstance(module, Embedding)
        for prefix, weight in zip(module.prefixes, module.weights, strict=True):
            parts = [getattr(module, name) for name in module.part_names(prefix).values()]
            if id(parts[0]) not in seen:
                seen.add(id(parts[0]))
                count += (0 if is_excluded else weight.size) - sum(each.numel() for each in parts)
    return count


def warn_of_no_adapters(original: Callable[..., Any], model: Any) -> Any:
    """No error, since `Trainer` also evaluates, and a head alone may be what is trained."""
    packed = packed_modules(model)
    if packed and not any(getattr(each, "peft_config", None) for each in model.modules()):
        warnings.warn(
            f"Trainer cannot change the {len(packed)} packed layers of this model, and it has no "
            "adapters: only what is not packed, such as norms, embeddings and the head, can be "
            "trained. peft.get_peft_model adds adapters",
            stacklevel=4,
        )
    return original(model)


def widen_plain_parameters(model: Any) -> bool:
    """PEFT's own cast to float32 would widen scales too. False for a model with nothing packed."""
    if not packed_modules(model):
        return False
    model.float()
    return True
