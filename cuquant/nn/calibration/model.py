"""Calibrates a whole model, a block at a time.

The samples run through the original model and through the model as quantized so far, and each
layer is quantized to bring the second back to the first. Each stack of blocks, such as a vision
tower or a decoder, starts from the inputs that the original model gives it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch

from cuquant.core.arrays import FLOAT32, DType
from cuquant.core.checks import blame, value_dtype
from cuquant.nn import private
from cuquant.nn.calibration import chains
from cuquant.nn.calibration.batches import Batch, as_batches
from cuquant.nn.calibration.calls import Call, replaced
from cuquant.nn.calibration.chains import Stack, Stream
from cuquant.nn.calibration.stages import Replay, Stage, find_stages
from cuquant.nn.calibration.statistics import Statistics, matmul_precision
from cuquant.nn.layers import MATRIX, STACKS, Layer
from cuquant.ops.quantization import dequantize
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.quantizer import Quantizer

NOT_REACHED = "not reached by the samples, or of an unknown kind"


class Run(NamedTuple):
    """One batch in one block."""

    batch: Batch
    original: Replay
    quantized: Replay


class Calibration:
    """It leaves the model as it was.

    With a `device`, each block visits it in turn, and all samples must take one path through the
    model, as token ids do. `dtype` stands for that of the weights.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        layers: Sequence[Layer],
        quantizer: Quantizer,
        device: torch.device | None = None,
        dtype: DType | None = None,
    ) -> None:
        self._model, self._quantizer, self._device, self._dtype = model, quantizer, device, dtype
        self._layers = [each for each in layers if each.weights == MATRIX or _is_routed(each)]
        self._weights: dict[str, list[QuantizedArray]] = {}
        self._errors: list[torch.Tensor] = []
        self._rounded: dict[torch.nn.Parameter, torch.Tensor] = {}  # in the block at hand

    @property
    def errors(self) -> list[float]:
        """The relative RMS error of layers' outputs: calibrated, and had each been rounded."""
        return torch.stack(self._errors).mean(dim=0).sqrt().tolist()

    def run(
        self, samples: Iterable[Any], on_progress: Callable[[int], object] = lambda layers: None
    ) -> dict[str, list[QuantizedArray]]:
        """The `matrices` of each layer that the samples reach, quantized, by the layer's name."""
        batches, model = as_batches(self._model, samples), self._model
        if self._device:
            batches = [
                batch._replace(call=batch.call.mapped(lambda tensor: tensor.to(self._device)))
                for batch in batches
            ]
        stacks, left = list(chains.find_stacks(model)), self._layers
        whole = []  # the stacks that are no chains
        # Matmuls may round their operands to 16 bits, which is far finer than what is measured.
        with torch.no_grad(), matmul_precision("medium"), _evaluating(model):
            for stack in stacks:
                if not (layers := _inside(stack, left)):
                    continue
                # Paging the first block in for each batch would cost more than running it.
                with self._paging(stacks), self._visiting(_tensors(stack[0])):
                    calls = self._record(stack, batches)
                if calls is None:
                    whole.append(stack)
                    continue
                self._calibrate_chain(stack, layers, batches, calls, on_progress)
                done = {layer.name for layer in layers}
                left = [layer for layer in left if layer.name not in done]
            if left:  # the model itself is their block
                with self._paging([stack for stack in stacks if stack not in whole]):
                    runs = [_start(model, batch, batch.call) for batch in batches]
                    self._calibrate_block(model, left, runs, on_progress)
        self._rounded.clear()
        return self._weights

    def _record(self, stack: Stack, batches: list[Batch]) -> list[list[Call | None]] | None:
        """By batch, the call of each block. None unless the blocks are a chain."""
        recorded, checked = [], set()
        for batch in batches:
            calls = chains.record_calls(self._model, stack, batch.call)
            if calls is None:
                return None
            if self._device and not any(calls):
                return [calls] * len(batches)
            if (path := (batch.kind, *map(bool, calls))) not in checked and any(calls):
                if not chains.matches_model(self._model, stack, batch.call, calls):
                    return None
                checked.add(path)
            recorded.append(calls)
        return recorded

    def _calibrate_chain(
        self,
        stack: Stack,
        layers: list[Layer],
        batches: list[Batch],
        calls: list[list[Call | None]],
        on_progress: Callable[[int], object],
    ) -> None:
        streams = [(Stream(), Stream())] * len(batches)  # original and quantized
        for index, block in enumerate(stack):
            runs = {
                number: _start(block, batch, call, *streams[number])
                for number, batch in enumerate(batches)
                if (call := calls[number][index])
            }
            if not runs:
                continue
            # A layer that several blocks share is calibrated in the first.
            own = [each for each in _inside([block], layers) if each.name not in self._weights]
            with self._visiting(_tensors(block)):
                self._calibrate_block(block, own, list(runs.values()), on_progress)
                for number in list(runs) if block is not stack[-1] else ():
                    streams[number] = self._both(runs.pop(number), Replay.run)
            self._rounded.clear()

    def _calibrate_block(
        self,
        block: torch.nn.Module,
        layers: list[Layer],
        runs: list[Run],
        on_progress: Callable[[int], object],
    ) -> None:
        probes = runs[:1] if self._device and block is self._model else runs
        for stage in find_stages(block, layers, (run.original.bound() for run in probes)):
            with blame(stage.layers[0].name):
                self._calibrate(stage, runs)
            on_progress(len(stage.layers))

    @contextmanager
    def _paging(self, stacks: list[Stack]) -> Iterator[None]:
        """Put the model on the device. The blocks of `stacks` are there only while they run."""

        def paged(block: torch.nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
            with self._visiting(_tensors(block)):
                return forward(*args, **kwargs)

        blocks = {block for stack in stacks for block in stack} if self._device else set()
        inside = {module for block in blocks for module in block.modules()}
        outside = [module for module in self._model.modules() if module not in inside]
        with ExitStack() as patches:
            for module in outside if self._device else ():
                patches.enter_context(self._visiting(_tensors(module, recurse=False)))
            for block in blocks:
                forward = partial(paged, block, block.forward)
                patches.enter_context(replaced(block, "forward", forward))
            yield

    def _visiting(self, tensors: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        return _holding({each: each.data.to(self._device) for each in tensors if self._device})

    def _both(self, run: Run, action: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
        """The result in the original model, and in the quantized one."""
        original = action(run.original, *args)
        with _holding(self._rounded):
            return original, action(run.quantized, *args)

    def _calibrate(self, stage: Stage, runs: list[Run]) -> None:
        def inputs() -> Iterator[tuple[list[torch.Tensor], Run]]:
            """The stage's input in the original model, then its arguments in the quantized one."""
            for run in runs:
                x, y = self._both(run, Replay.inputs_of, stage)
                if x and y and x[0].shape == y[0].shape:
                    used = (x[0], *y[: 3 if is_routed else 1])
                    yield [run.batch.without_padding(each) for each in used], run

        if is_routed := _is_routed(stage.layers[0]):
            self._calibrate_experts(stage.layers[0], [values for values, _ in inputs()])
            return
        # As one matrix, they share a Hessian and nvfp4's tensor scale.
        matrices = [layer.matrices()[0] for layer in stage.layers]
        statistics = Statistics(torch.cat(matrices)[None])
        for (x, y), (batch, original, quantized) in inputs():
            residual = None
            if stage.adds_to_stream:
                error = original.residual_before(stage) - quantized.residual_before(stage)
                residual = batch.without_padding(error)
            statistics.add(0, x, y, residual)
        joined = self._quantize(statistics, matrices[0])[0]
        bounds = pairwise(accumulate(map(len, matrices), initial=0))
        for layer, (start, stop) in zip(stage.layers, bounds, strict=True):
            self._keep(layer, MATRIX[0], joined[start:stop])

    def _calibrate_experts(self, layer: Layer, batches: list[list[torch.Tensor]]) -> None:
        """Both models follow the quantized one's routing, and a token counts by its weight."""
        module, (gate_up, down) = layer.module, layer.matrices()
        bias = getattr(module, f"{STACKS[0]}_bias", None)

        def gather(weight: torch.Tensor, *inputs_of: Callable[..., Any]) -> QuantizedArray:
            statistics = Statistics(weight)
            for *streams, indices, routing in batches:
                for expert in range(len(weight)):
                    tokens, slots = torch.where(indices == expert)
                    shares = routing[tokens, slots, None].float()
                    x, y = (
                        input_of(expert, stream.flatten(0, -2)[tokens]) * shares
                        for input_of, stream in zip(inputs_of, streams, strict=True)
                    )
                    statistics.add(expert, x, y)
            return self._quantize(statistics, weight)

        def through(stack: torch.Tensor) -> Callable[..., Any]:
            return lambda expert, x: private.apply_gate(
                module,
                torch.nn.functional.linear(
                    x, stack[expert], None if bias is None else bias[expert]
                ),
            )

        first = gather(gate_up, lambda expert, x: x, lambda expert, y: y)
        rounded = self._keep(layer, STACKS[0], first)
        self._keep(layer, STACKS[1], gather(down, through(gate_up), through(rounded)))

    def _quantize(self, statistics: Statistics, like: torch.Tensor) -> QuantizedArray:
        dtype = self._dtype or value_dtype("calibration", like.dtype)
        q = statistics.quantize(self._quantizer, dtype)
        self._errors.append(statistics.errors(q, self._quantizer))
        return q

    def _keep(self, layer: Layer, name: str, q: QuantizedArray) -> torch.Tensor:
        """Its parts get memory of their own, since files refuse tensors that share any."""
        weight = getattr(layer.module, name)
        rounded = dequantize(q, FLOAT32).to(weight.dtype)
        self._rounded[weight] = rounded.mT if layer.is_in_out else rounded
        home = "cpu" if self._device else weight.device
        kept = q.map(lambda part: part.to(home, copy=True))
        self._weights.setdefault(layer.name, []).append(kept)
        return rounded


def _is_routed(layer: Layer) -> bool:
    return layer.weights == STACKS and private.is_routed_experts(layer.module)


def _inside(blocks: Stack, layers: list[Layer]) -> list[Layer]:
    modules = {module for block in blocks for module in block.modules()}
    return [layer for layer in layers if layer.module in modules]


def _tensors(module: torch.nn.Module, recurse: bool = True) -> Iterator[torch.Tensor]:
    return chain(module.parameters(recurse), module.buffers(recurse))


def _start(block: torch.nn.Module, batch: Batch, call: Call, *streams: Stream) -> Run:
    original, quantized = streams or (Stream(), Stream())
    return Run(batch, Replay(block, call, original), Replay(block, call, quantized))


@contextmanager
def _holding(values: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Give tensors other values for a while."""
    earlier = {tensor: tensor.data for tensor in values}
    try:
        for tensor, value in values.items():
            tensor.data = value
        yield
    finally:
        for tensor, value in earlier.items():
            tensor.data = value


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, and no cache of keys and values, which would grow with each replay."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(replaced(module, "training", False))
            if getattr(getattr(module, "config", None), "use_cache", False):
                stack.enter_context(replaced(module.config, "use_cache", False))
        yield
