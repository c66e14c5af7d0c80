"""`DelayedScaling`: FP8 with a scale chosen from earlier calls, so that one pass is enough."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, VALUE_DTYPES, Array, Spec
from cuquant.core.compiling import is_compiling
from cuquant.core.formats import Scheme, find_format
from cuquant.core.op import Op, Operand
from cuquant.core.options import Recipe, Update
from cuquant.cuda.elementwise import delayed as gpu
from cuquant.interop import call, kind_of
from cuquant.interop.kind import TRACED
from cuquant.quantized.quantizer import QUANTIZER_OPERANDS
from cuquant.reference import delayed as host

LARGEST_MARGIN = 32
_SETTINGS = ("format", "history", "margin", "algorithm")
_SCALAR = Spec((), FLOAT32)
_MULTIPLIER = Operand("multiplier", (FLOAT32,), mutated=True, is_state=True)


START = Op(
    "DelayedScaling",
    (Operand("x", alignment=1),),
    lambda length, x: (_SCALAR, Spec((length,), FLOAT32)),
    host.start,
    gpu.start,
)
UPDATE = Op(
    "DelayedScaling.update",
    (_MULTIPLIER, Operand("amax_history", (FLOAT32,), mutated=True)),
    lambda *_: (),
    host.update,
    gpu.update,
)
SCALE = Op(
    "DelayedScaling.scale",
    (_MULTIPLIER._replace(mutated=False, is_state=False),),
    lambda *_: (_SCALAR,),
    host.scale,
    gpu.scale,
)


class DelayedScaling:
    """An FP8 quantizer whose one scale comes from the amax of earlier calls.

    Each call encodes under the current scale, which starts at 1, and folds its largest finite
    magnitude into ``amax_history[0]``. `update` then chooses the next scale. The state lives
    where the first input was, and nothing here waits for the GPU. With activation checkpointing,
    call `update` after the backward pass, which must find the scale that the forward pass used.

    Parameters
    ----------
    format : "fp8_e4m3" or "fp8_e5m2"
    history : int
        How many magnitudes are kept.
    margin : int
        Powers of two left free above the chosen magnitude, from 0 to 32.
    algorithm : "max" or "most_recent"
        Which magnitude of the history is chosen.
    """

    def __init__(
        self, format: str, *, history: int = 1024, margin: int = 0, algorithm: str = "max"
    ) -> None:
        found = find_format("DelayedScaling", format, to_make=True)
        self.format = format
        self.history = checks.integer("DelayedScaling", "history", history)
        self.margin = checks.integer("DelayedScaling", "margin", margin)
        self.algorithm = algorithm
        with checks.blame("DelayedScaling"):
            if not found.scaling.may_be_delayed:
                raise ValueError(f"format must be fp8_e4m3 or fp8_e5m2, not {format!r}")
            if history < 1:
                raise ValueError(f"history must be at least 1, not {history}")
            if not 0 <= margin <= LARGEST_MARGIN:
                raise ValueError(f"margin must be from 0 to {LARGEST_MARGIN}, not {margin}")
            if algorithm not in ("max", "most_recent"):
                raise ValueError(f"algorithm must be 'max' or 'most_recent', not {algorithm!r}")
        self.recipe = Recipe(Scheme(format, "tensor"), "absmax")
        self._update = Update(found.element.largest / 2**self.margin, algorithm == "most_recent")
        self._state: tuple[Array, ...] = ()  # the multiplier and the history
        self._is_stand_in = False  # the state began on meta or fake tensors, and has no values

    @property
    def scale(self) -> Array:
        """The scale that the next call will store, as a new 0-d array."""
        return call(SCALE, None, self._state[:1])[0] if self._state else np.ones((), FLOAT32)

    @property
    def amax_history(self) -> Array:
        """The magnitudes kept. Entry 0 collects those since the last `update`."""
        return self._state[1][...] if self._state else np.zeros(self.history, FLOAT32)

    def update(self) -> None:
        """Choose the next scale and roll the history. Arrays already quantized keep their own."""
        if self._state:
            call(UPDATE, self._update, self._state)
            if not is_compiling():
                kind_of(self._state[0]).note_change(self._state[0])

    def operands_for(self, x: Array) -> tuple[Array, ...]:
        kind, compiling = kind_of(x), is_compiling()
        if not self._state or (self._is_stand_in and (compiling or kind.device(x) != TRACED)):
            if kind.spec(x).dtype not in VALUE_DTYPES:
                return (None,) * len(QUANTIZER_OPERANDS)  # the call itself refuses x
            state = call(START, self.history, (kind.detach(x),))
            self._state = tuple([kind.variable(array) for array in state])
            self._is_stand_in = not compiling and kind.device(state[0]) == TRACED
        if not compiling:
            kind_of(self._state[0]).note_read(self._state[0])
        return (None, None, None, *self._state)

    def __getstate__(self) -> dict[str, Any]:
        """Arrays and Python's own values alone, so that a pickle outlives our private types."""
        multiplier, amax_history = [array[...] for array in self._state] or (None, None)
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {**settings, "multiplier": multiplier, "amax_history": amax_history}

    def __setstate__(self, state: dict[str, Any]) -> None:
        DelayedScaling.__init__(self, **{name: state[name] for name in _SETTINGS})
        arrays = state["multiplier"], state["amax_history"]
        self._state = tuple([kind_of(each).variable(each) for each in arrays if each is not None])

    def __repr__(self) -> str:
        return (
            f"DelayedScaling({self.format!r}, history={self.history}, margin={self.margin}, "
            f"algorithm={self.algorithm!r})"
        )


@dataclass(frozen=True)
class DelayedAlongAxis:
    """A `DelayedScaling` whose codes are laid out with `axis` last. It shares that one's state."""

    scaling: DelayedScaling
    axis: int

    @property
    def recipe(self) -> Recipe:
        return Recipe(Scheme(self.scaling.format, "tensor", self.axis), "absmax")

    def operands_for(self, x: Array) -> tuple[Array, ...]:
        return self.scaling.operands_for(x)
