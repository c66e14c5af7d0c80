"""What the modules share: packed weights held as frozen parameters, which no cast changes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from cuquant.checkpoints.layouts import native
from cuquant.core.arrays import DTYPES_BY_NAME, Array
from cuquant.core.formats import Scheme
from cuquant.interop import as_array, kind_of, to_host
from cuquant.interop.numpy_arrays import NUMPY
from cuquant.interop.torch.arrays import TENSORS, TORCH_DTYPES
from cuquant.interop.torch.private import is_any_autocast_enabled
from cuquant.nn.private import Initialized
from cuquant.ops.gemm.inputs import FEW_TOKENS
from cuquant.quantized.array import QuantizedArray

# A part's name in a QuantizedArray, and in a module.
PARAMETER_NAMES = {
    "data": "codes",
    "scales": "scales",
    "tensor_scale": "tensor_scale",
    "zero_points": "zero_points",
}

FAST_PATH = "cuquant_fast_path"  # the attribute of a decoder that holds its fused form


def as_tensor(array: Array) -> torch.Tensor:
    """Shares memory with an array on a GPU, and copies one of NumPy's."""
    if isinstance(array, torch.Tensor):
        return array
    if kind_of(array) is NUMPY:
        return TENSORS.copy_of(to_host(array))
    return torch.from_dlpack(array)


def on_meta(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().to("meta")


def narrowed(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """`x` in the 16 bits that it is multiplied in, and whether the result goes back to float32."""
    if is_any_autocast_enabled() and not x.is_meta:
        device = x.device.type
        if torch.is_autocast_enabled(device):
            return x.to(torch.get_autocast_dtype(device)), False
    return (x.bfloat16(), True) if x.dtype is torch.float32 else (x, False)


def record_tensor(q: QuantizedArray, keys: Mapping[str, str]) -> torch.Tensor:
    """What describes `q` in a state dict, where `keys` names its parts within their module."""
    return torch.from_numpy(native.encode_record(native.record(q, keys)))


def read_record(tensor: Any, name: str) -> dict[str, Any] | None:
    """None for anything that is not a `record_tensor`."""
    is_bytes = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.uint8
    if not is_bytes or tensor.is_meta or not native.may_be_record(tensor.shape):
        return None
    return native.decode_record(to_host(tensor), name)


class PackedModule(torch.nn.Module, Initialized):
    """Parts are parameters, since DistributedDataParallel would send buffers at every step.

    A weight's parameters share a prefix. It is put together from them at each call, since hooks
    that offload a module swap them.

    In a state dict each weight also has a record of its format, under the name of the 16-bit weight
    that it stands for. Records are made on demand, so no move or cast of the module can harm them.
    """

    has_records = True
    was_in_out = False  # whether the module that it replaced kept its weights as [..., in, out]

    def __init__(self, weight: QuantizedArray, options: dict[str, Any]) -> None:
        torch.nn.Module.__init__(self)  # and not that of torch's Linear, which makes a weight
        self.options = {name: value for name, value in options.items() if _is_set(value)}
        self.value_dtype = TORCH_DTYPES[weight.dtype]  # follows casts, as a 16-bit weight's would
        # Python's own values, which pickle for good and cost compiled code a single guard.
        self._layouts: dict[str, tuple[Any, ...]] = {}

    @property
    def prefixes(self) -> list[str]:
        """One for each weight, in the constructor's order."""
        return list(self._layouts)

    @property
    def weight_names(self) -> dict[str, str]:
        """By prefix, what a 16-bit module calls each weight."""
        return {prefix: f"{prefix}proj" if prefix else "weight" for prefix in self._layouts}

    @property
    def weights(self) -> list[QuantizedArray]:
        return [self._packed(prefix) for prefix in self._layouts]

    def share_parts(self, source: "PackedModule") -> None:
        """Tie this module's one weight to that of `source`, which alone records their format."""
        for name in self.part_names("").values():
            self._parameters[name] = source._parameters[name]
        self.has_records = False

    def part_names(self, prefix: str) -> dict[str, str]:
        """The parameter that holds each part that a weight has."""
        names = {part: prefix + name for part, name in PARAMETER_NAMES.items()}
        return {part: name for part, name in names.items() if self._parameters[name] is not None}

    def all_part_names(self) -> list[str]:
        return [name for prefix in self._layouts for name in self.part_names(prefix).values()]

    def freeze_parts(self) -> None:
        for part in self._parts():
            part.requires_grad_(False)

    def put_biases_first(self) -> bool:
        """Have `parameters` give the parts last. False if there is no bias to go before them."""
        names = self.all_part_names()
        for name in names:
            self._parameters[name] = self._parameters.pop(name)
        return len(list(self.parameters(recurse=False))) > len(names)

    def _parts(self) -> list[torch.Tensor]:
        return [self._parameters[name] for name in self.all_part_names()]

    @contextmanager
    def showing_values(self) -> Iterator[None]:
        """List the weights among the parameters, under a 16-bit module's names and in its order."""
        own, shown = self._parameters, {}
        for name in self.weight_names.values():
            shown[name] = getattr(self, name)
            shown |= {bias: own[bias] for bias in own if bias == f"{name}_bias"}
        self._parameters: dict[str, Any] = shown | own
        try:
            yield
        finally:
            self._parameters = own

    def _register_weight(self, prefix: str, weight: QuantizedArray) -> None:
        names = tuple(prefix + name for name in PARAMETER_NAMES.values())
        device = as_tensor(weight.data[:0]).device
        for name, field in zip(names, PARAMETER_NAMES, strict=True):
            if (part := getattr(weight, field)) is not None:
                part = as_tensor(part).detach().to(device).contiguous()
                part = torch.nn.Parameter(part, requires_grad=False)
            self.register_parameter(name, part)
        layout = names, tuple(weight.scheme), tuple(weight.shape), weight.dtype.name
        self._layouts[prefix] = layout

    def _register_bias(self, name: str, bias: Array | None) -> None:
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            tensor = as_tensor(as_array(type(self).__name__, name, bias))
            bias = torch.nn.Parameter(tensor.detach().to(next(self.parameters()).device))
        self.register_parameter(name, bias)

    def _packed(self, prefix: str) -> QuantizedArray:
        (codes, scales, tensor_scale, zero_points), scheme, shape, dtype = self._layouts[prefix]
        own = self._parameters
        parts = own[codes], own[scales], own[tensor_scale], None, own[zero_points]
        return QuantizedArray.from_parts(parts, Scheme(*scheme), (shape, DTYPES_BY_NAME[dtype]))

    def options_for(self, x: torch.Tensor) -> dict[str, Any]:
        """The keywords of the GEMM for this input."""
        options = self.options
        may_skip = "quantize_inputs" in options and "batch_invariant" not in options
        if may_skip and x.numel() <= FEW_TOKENS * x.shape[-1]:
            return {**options, "quantize_inputs": None}
        return options

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        parts = self._parts()

        def without_casting_parts(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is part for part in parts):
                outcome = fn(tensor.new_empty(0))
                if outcome.dtype != tensor.dtype:
                    return tensor.to(outcome.device)
            return fn(tensor)

        self.value_dtype = fn(parts[0].new_empty(0, dtype=self.value_dtype)).dtype
        return super()._apply(without_casting_parts, recurse)

    def _is_saved_in_out(self) -> bool:
        return self.was_in_out

    def _save_to_state_dict(self, destination: Any, path: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, path, keep_vars)
        for prefix, name in self.weight_names.items() if self.has_records else ():
            q = self._packed(prefix)
            q = q.mT if self._is_saved_in_out() else q
            destination[path + name] = record_tensor(q, self.part_names(prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], path: str, *args: Any) -> None:
        *_, errors = args
        state_dict = dict(state_dict)
        if conflicts := [c for p in self.prefixes if (c := self._conflict(state_dict, path, p))]:
            errors += conflicts
            return
        for prefix in self.prefixes:
            scales = self._parameters[prefix + "scales"]
            given = state_dict.get(f"{path}{prefix}scales")
            if given is not None and given.dtype != scales.dtype:
                scales.data = scales.data.to(given.dtype)  # int4's, which a copy must not round
        super()._load_from_state_dict(state_dict, path, *args)

    def _conflict(self, state_dict: dict[str, Any], path: str, prefix: str) -> str | None:
        """Why a state dict's weight is in another format than this module's. Takes its record out.

        Version 0.2 wrote no records, and there only the parts' dtypes can give it away.
        """
        q, key = self._packed(prefix), path + self.weight_names[prefix]
        ours = _format_of(native.record(q, self.part_names(prefix)))
        if record := read_record(state_dict.get(key), key):
            del state_dict[key]
            if (theirs := _format_of(record)) != ours:
                return f"{key} is {theirs} in the state dict, and {ours} in the model."
        for name in self.part_names(prefix).values():
            own, given = self._parameters[name], state_dict.get(path + name)
            if not isinstance(given, torch.Tensor) or given.dtype == own.dtype:
                continue
            if not (q.format == "int4" and own.is_floating_point() and given.is_floating_point()):
                return f"{path + name} is {given.dtype}, and the model's {ours} has {own.dtype}."
        return None

    def _describe(self, prefix: str) -> str:
        weight = self._packed(prefix)
        return f"{weight.format} {list(weight.shape)} with block={weight.block!r}"

    def _describe_options(self) -> str:
        return "".join(f", {name}={value!r}" for name, value in self.options.items())


def packed_modules(model: Any) -> dict[str, PackedModule]:
    """By name. There are none in what is no module, which `Trainer` may be given."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {name: each for name, each in modules if isinstance(each, PackedModule)}


def _format_of(record: Mapping[str, Any]) -> str:
    block = tuple(record["block"]) if isinstance(record["block"], list) else record["block"]
    zero_points = " and zero points" if "zero_points" in record["parts"] else ""
    order = ", in act-order" if native.COLUMNS in record["parts"] else ""
    return f"{record['format']} with block={block!r}{zero_points}{order}"


def _is_set(option: Any) -> bool:
    return option is not None and option is not False
