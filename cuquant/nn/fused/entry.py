"""Takes a decoder's `forward` and the loop of `generate`, or leaves the call to transformers.

The two are wrapped on transformers' classes, and act only on a model that has a `FastPath`. Bound
to the model itself they would make a cycle, and its memory would wait for the garbage collector.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from cuquant.core.checks import either
from cuquant.core.compiling import is_compiling
from cuquant.interop.torch import private as torch_private
from cuquant.interop.torch.arrays import is_watched
from cuquant.nn import private
from cuquant.nn.fused import coverage, generation
from cuquant.nn.fused.blocks import Context, Decoder
from cuquant.nn.fused.cache import FORMATS, Contents, FusedCache, capacity_for
from cuquant.nn.fused.coverage import NotFused
from cuquant.nn.fused.generation import Generation, Request
from cuquant.nn.fused.sequences import with_new_tokens
from cuquant.nn.fused.session import Session
from cuquant.nn.fused.state import State
from cuquant.nn.packed import FAST_PATH

_CACHE_NAMES = ("cache", "past_key_values")
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_PLACING = ("attention_mask", "position_ids", "use_cache", *_CACHE_NAMES)


class FastPath:
    """A model's settings for the fast path. Pickles name this class, and hold only those."""

    def __init__(self, decoder_class: type, cache_format: str | None) -> None:
        self.decoder_class, self.cache_format, self.state = decoder_class, cache_format, State()
        self.last_refusal: str | None = None  # of the latest call
        private.intercept(decoder_class, "forward", _forward)
        private.intercept(decoder_class, torch_private.MODULE_MOVE, _move)
        private.intercept_sampling(_sample)

    def __reduce__(self) -> tuple[Any, ...]:
        return FastPath, (self.decoder_class, self.cache_format)

    def forget_weights(self) -> None:
        self.state = State()

    def refuse(self, reason: NotFused, uses_cache: bool) -> None:
        self.last_refusal = str(reason)
        if self.cache_format and uses_cache:
            raise ValueError(f"cache_format={self.cache_format!r} cannot be applied: {reason}")


def decoder_of(model: Any) -> Any:
    base = getattr(model, "base_model", model)
    return getattr(base, "language_model", base)


def check_cache_format(model: torch.nn.Module, cache_format: str | None, fused: bool) -> None:
    """What can be said before the model is packed or run."""
    if cache_format is None:
        return
    if cache_format not in list(FORMATS):
        raise ValueError(f"cache_format must be {either(map(repr, FORMATS))}, not {cache_format!r}")
    try:
        if not fused:
            raise NotFused("it needs fused=True")
        for decoder in _decoders(model) or [decoder_of(model)]:
            coverage.architecture_of(decoder)
    except NotFused as reason:
        raise ValueError(f"cache_format={cache_format!r} cannot be applied: {reason}") from None


def _decoders(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [m for m in model.modules() if coverage.stock_name(m) in coverage.ARCHITECTURES]


def configure(model: torch.nn.Module, cache_format: str | None, fused: bool) -> None:
    """A model that is packed in several calls keeps the cache format of an earlier one."""
    for decoder in _decoders(model):
        earlier = getattr(vars(decoder).pop(FAST_PATH, None), "cache_format", None)
        if fused:
            setattr(decoder, FAST_PATH, FastPath(type(decoder), cache_format or earlier))


def report(model: torch.nn.Module) -> list[str]:
    """The lines of `describe` about the fast path."""
    model = getattr(model, "get_base_model", lambda: model)()  # under PEFT's wrapper
    module = next(iter(_decoders(model)), decoder_of(model))
    try:
        coverage.architecture_of(module)
        if (path := getattr(module, FAST_PATH, None)) is None:
            raise NotFused("fused=False, or cuquant has not packed this model")
        with torch.no_grad():
            decoder = path.state.decoder(module)
    except NotFused as reason:
        return [f"Not fused: {reason}."]
    layers = f"{len(decoder.layers)} layers"
    cache = path.cache_format or str(decoder.dtype).removeprefix("torch.")
    lines = [f"Fused: the norms, attention and MLPs of {layers}, with the KV cache in {cache}."]
    try:
        path.state.give_back(path.state.session(model, module, lambda session: None))
        lines.append("generate runs the fused loop, and on a GPU replays a CUDA graph.")
    except NotFused as reason:
        lines.append(f"generate is transformers' own: {reason}.")
    if path.last_refusal:
        lines.append(f"The last call ran transformers' own code: {path.last_refusal}.")
    return lines


def _move(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """The old weights, and any idle cache, must not outlive a move to another device."""
    if path := vars(module).get(FAST_PATH):
        path.forget_weights()
    return original(module, *args, **kwargs)


def _check_inference(inputs: Mapping[str, Any], known: tuple[str, ...], config: Any) -> None:
    if torch.is_grad_enabled():
        raise NotFused("gradients are enabled; torch.no_grad() ends that")
    if is_watched() or torch_private.is_transform_active():
        raise NotFused("the model is being traced")
    if torch_private.is_any_autocast_enabled():
        raise NotFused("autocast is enabled")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise NotFused("the caller is capturing a CUDA graph")
    for name in _EXTRA_OUTPUTS:
        if inputs.get(name) or getattr(config, name, False):
            raise NotFused(f"{name} is set")
    for name, value in inputs.items():
        if name not in (*known, *_PLACING, *_EXTRA_OUTPUTS) and value is not None:
            raise NotFused(f"it was given {name}")


def _cache_of(inputs: Mapping[str, Any]) -> Any:
    return next((inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None), None)


def _check_own(cache: Any, path: FastPath, module: Any) -> None:
    if not isinstance(cache, FusedCache) or cache.contents is None:
        raise NotFused(f"the cache is a {type(cache).__name__} in transformers' own layout")
    storage, config = cache.contents.storage, module.config
    theirs = storage.format, storage.dtype, storage.device, len(storage.layers)
    if theirs != (path.cache_format, module.dtype, module.device, config.num_hidden_layers):
        raise NotFused("the cache has another format, dtype, device or depth than the model")


def _forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    path = getattr(module, FAST_PATH, None)
    if path is None:
        return original(module, *args, **kwargs)
    use_cache = kwargs.get("use_cache")
    uses_cache = module.config.use_cache if use_cache is None else use_cache
    uses_cache = uses_cache or _cache_of(kwargs) is not None
    if is_compiling():
        if path.cache_format and uses_cache:
            raise ValueError("cache_format cannot be applied under torch.compile")
    elif not path.state.is_probing:
        try:
            return _fused_forward(path, module, args, kwargs, uses_cache)
        except NotFused as reason:
            path.refuse(reason, uses_cache)
    return original(module, *args, **kwargs)


def _fused_forward(
    path: FastPath, module: Any, args: tuple[Any, ...], inputs: dict[str, Any], uses_cache: bool
) -> Any:
    known = ("input_ids", "inputs_embeds", "return_dict", "num_items_in_batch")
    _check_inference(inputs, known, module.config)
    if (cache := _cache_of(inputs)) is not None:
        _check_own(cache, path, module)
    ids: Any = args[0] if args else inputs.get("input_ids")
    embedded: Any = inputs.get("inputs_embeds")
    given, rank = (embedded, 3) if ids is None else (ids, 2)
    is_plain = type(given) is torch.Tensor and given.ndim == rank and len(args) <= 1
    if not is_plain or (ids is not None and embedded is not None):
        raise NotFused("its inputs are not one batch of ids or embeddings, and keywords")
    if given.device != module.device or (ids is None and given.dtype != module.dtype):
        raise NotFused("its inputs have another device or dtype than the model")
    if not inputs.get("return_dict", module.config.return_dict):
        raise NotFused("return_dict is not set")

    (batch, tokens), past = given.shape[:2], cache.contents.sequences if cache is not None else None
    placing = inputs.get("attention_mask"), inputs.get("position_ids")
    sequences = with_new_tokens(past, batch, tokens, *placing)
    first_column, length = sequences.columns - tokens, sequences.longest
    if sequences.has_gaps(first_column):
        raise NotFused("a sequence has padding inside it")

    def run(decoder: Decoder) -> tuple[torch.Tensor, Contents]:
        sequences.check_window(decoder.shortest_window, sequences.columns)
        is_long = decoder.rotary.is_long((past or sequences).extent, sequences.extent)
        if cache is None:
            storage = decoder.storage(batch, length, path.cache_format, uses_cache)
        elif (storage := cache.contents.storage).capacity < length:
            storage.grow(capacity_for(length, sys.maxsize))
        tables = decoder.rotary.tables(sequences.extent, is_long)
        context = Context(storage, sequences.positions(first_column).to(given.device), tables)
        hidden = decoder(embedded if ids is None else decoder.embed(ids), context)
        turns = _turns(decoder, tables, sequences.shifts) if sequences.shifts.any() else None
        return hidden, Contents(storage, sequences, turns)

    decoder = path.state.decoder(module, run if cache is None else None)
    hidden, contents = run(decoder)
    if cache is not None:
        cache.contents = contents
    elif uses_cache:
        cache = FusedCache(decoder.config, contents)
    path.last_refusal = None
    has_experts = decoder.architecture.has_experts
    return (MoeModelOutputWithPast if has_experts else BaseModelOutputWithPast)(hidden, cache)


def _turns(decoder: Decoder, tables: Any, shifts: torch.Tensor) -> list[torch.Tensor]:
    """Pure rotations: the keys have any factor of YaRN's already."""
    turns = {kind: each[:, shifts] / each[0, 0] for kind, each in tables.items()}
    return [turns[decoder.rotary.layer_type(index)] for index in range(len(decoder.layers))]


def _sample(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    module = decoder_of(model)
    path = getattr(module, FAST_PATH, None)
    if path is None:
        return original(model, *args, **kwargs)
    try:
        session, call = _start(path, model, module, *args, **kwargs)
    except NotFused as reason:
        refusal = reason.with_traceback(None)
    else:
        path.last_refusal = None
        result = call.run()
        path.state.give_back(session)
        return result
    path.refuse(refusal, _cache_of(kwargs) is not None)
    result = original(model, *args, **kwargs)
    path.last_refusal = str(refusal)  # and not what followed from it in each step
    return result


def _start(
    path: FastPath,
    model: Any,
    module: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> tuple[Session, Generation]:
    # Gemma 3's processor marks the tokens of images, even where there are none.
    if (kinds := inputs.get("token_type_ids")) is not None and not kinds.any():
        del inputs["token_type_ids"]
    _check_inference(inputs, ("logits_to_keep",), generation_config)
    if synced_gpus:
        raise NotFused("synced_gpus is set")
    if (cache := _cache_of(inputs)) is None:
        raise NotFused("use_cache is not set")
    if generation.is_fresh(cache):
        cache = None
    else:
        _check_own(cache, path, module)
    request = Request(input_ids, logits_processor, stopping_criteria, generation_config, streamer)

    def begin(session: Session) -> Generation:
        prompt = generation.read_prompt(session.decoder, request, inputs, cache)
        return Generation(session, request, prompt, path.cache_format)

    def rehearse(session: Session) -> None:
        with suppress(NotFused):  # of this call, which must not be held against the model
            begin(session).prefill()
            session.step(input_ids[:, -1], may_capture=False)

    session = path.state.session(model, module, rehearse)
    return session, begin(session)
