"""`Quantizer`: a format with its options, checked once."""

from collections.abc import Callable
from dataclasses import KW_ONLY, Field, dataclass, field, fields
from typing import Any

import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import (
    FLOAT32,
    FLOAT64,
    HOST,
    INT32,
    INT64,
    UINT32,
    UINT64,
    VALUE_DTYPES,
    Array,
    DType,
)
from cuquant.core.compiling import is_compiling
from cuquant.core.formats import (
    FORMATS,
    Block,
    Format,
    Scheme,
    checked_block,
    find_format,
)
from cuquant.core.op import Operand
from cuquant.core.options import Recipe
from cuquant.interop import as_array, host_copy, kind_of, spec_of, to_host
from cuquant.interop.registry import PYTHON_VALUES

SMALLEST_SCALE = 2.0**-126
WIDEST_INTEGER = 2**24  # the last that float32 counts to exactly

GROUPS = Operand("groups", (INT64, INT32, UINT32, UINT64), optional=True, small=True, alignment=1)

# Every quantizing op ends with these operands.
QUANTIZER_OPERANDS = (
    Operand("scale", (*VALUE_DTYPES, FLOAT64), optional=True, small=True, alignment=1),
    Operand("seed", (UINT64, INT64, UINT32, INT32), optional=True, small=True, alignment=1),
    GROUPS,
    Operand("the DelayedScaling's state", (FLOAT32,), optional=True, is_state=True),
    Operand("amax_history", (FLOAT32,), optional=True, mutated=True),
)


@dataclass(frozen=True, repr=False)
class Quantizer:
    """A format with its options, for `quantize`, `fake_quantize` and any `quantize=` argument.

    Parameters
    ----------
    format : str
        One of the formats in the table of `quantize`.
    block : "tensor", "row", int or (int, int), optional
        What shares a scale: everything, a row, a run along `axis`, or a tile.
    axis : int
        The axis that blocks run along. The parts are laid out with it last.
    scale : float or 0-d array, optional
        Replaces the computed scale of a whole tensor, or nvfp4's `tensor_scale`.
    scale_rule : str, optional
        How a scale follows from the largest magnitude under it.
    amax_epsilon : float
        fp8: a floor under that magnitude.
    qmin, qmax : int, optional
        int8: the range of the elements, -127 to 127 by default.
    rounding : "nearest" or "stochastic"
    seed : int or 0-d uint64 array, optional
        Keys stochastic rounding.
    groups : 1-D integers, optional
        Row counts of a matrix. What was one scale for the tensor becomes one a group, and rows
        past their sum are padding.
    row_scaled : bool
        nvfp4: one `tensor_scale` a row.
    symmetric : bool
        int4: if False, each scale has a zero point, and the codes span just the values under it.
    """

    format: str
    _: KW_ONLY
    block: Block | None = None
    axis: int = -1
    scale: Any = None
    scale_rule: str | None = None
    amax_epsilon: float = 0.0
    qmin: int | None = None
    qmax: int | None = None
    rounding: str = "nearest"
    seed: Any = None
    groups: Any = None
    row_scaled: bool = False
    symmetric: bool = True
    recipe: Recipe = field(init=False, compare=False)
    _operands: tuple[Array, ...] = field(init=False, compare=False)
    # The same, with Python values in place of the NumPy arrays made here, for torch.compile.
    _literals: tuple[Any, ...] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        format = find_format("Quantizer", self.format, to_make=True)
        scheme = Scheme(
            format.name,
            checked_block("Quantizer", format, self.block),
            checks.integer("Quantizer", "axis", self.axis),
            checks.flag("Quantizer", "row_scaled", self.row_scaled),
            checks.flag("Quantizer", "symmetric", self.symmetric),
        )
        rule = format.scale_rules[0] if self.scale_rule is None else self.scale_rule
        epsilon = checks.non_negative("Quantizer", "amax_epsilon", self.amax_epsilon)
        qmin = -127 if self.qmin is None else checks.integer("Quantizer", "qmin", self.qmin)
        qmax = 127 if self.qmax is None else checks.integer("Quantizer", "qmax", self.qmax)
        recipe = Recipe(scheme, rule, epsilon, qmin, qmax)
        self._check_values(format, recipe)
        self._check_options_apply(format, recipe)
        self._check_combination(format, recipe)
        scale = _scalar("scale", self.scale, _host_scale)
        seed = _scalar("seed", self.seed, _host_seed)
        groups = self.groups
        literals = operands = (scale, seed, groups, None, None)
        if not is_compiling():
            counts = as_counts("Quantizer", groups)
            if counts is not None and kind_of(counts).device(counts) == HOST:
                counts = host_copy(counts)
                groups = tuple(counts.tolist())
            as_given = groups if isinstance(self.groups, PYTHON_VALUES) else counts
            literals = (scale, seed, as_given, None, None)
            operands = (_as_operand(scale, FLOAT32), _as_operand(seed, UINT64), counts, None, None)

        # Host values are read once, and kept as Python's own, which compare and hash.
        settle = object.__setattr__
        settle(self, "block", scheme.block)
        settle(self, "scale_rule", rule)
        settle(self, "scale", scale)
        settle(self, "seed", seed)
        settle(self, "groups", groups)
        settle(self, "recipe", recipe)
        settle(self, "_operands", operands)
        settle(self, "_literals", literals)

    def _check_values(self, format: Format, recipe: Recipe) -> None:
        if recipe.scale_rule not in format.scale_rules:
            rules = checks.either(map(repr, format.scale_rules))
            _refuse(f"{format.name} takes scale_rule={rules}, not {recipe.scale_rule!r}")
        if self.rounding not in ("nearest", "stochastic"):
            _refuse(f"rounding must be 'nearest' or 'stochastic', not {self.rounding!r}")
        if not -WIDEST_INTEGER <= recipe.qmin <= 0 < recipe.qmax <= WIDEST_INTEGER:
            _refuse(f"need -2^24 <= qmin <= 0 < qmax <= 2^24, not {recipe.qmin} and {recipe.qmax}")

    def _check_options_apply(self, format: Format, recipe: Recipe) -> None:
        is_set = {
            "scale": self.scale is not None,
            "amax_epsilon": recipe.amax_epsilon != 0,
            "qmin": self.qmin is not None,
            "qmax": self.qmax is not None,
            "rounding": self.rounding != "nearest",
            "groups": self.groups is not None,
            "row_scaled": recipe.scheme.row_scaled,
            "symmetric": not recipe.scheme.symmetric,
        }
        for option in is_set:
            if is_set[option] and option not in format.scaling.options:
                takers = [name for name in FORMATS if option in FORMATS[name].scaling.options]
                _refuse(
                    f"{option} does not apply to {format.name}, only to {checks.either(takers)}"
                )

    def _check_combination(self, format: Format, recipe: Recipe) -> None:
        block, row_scaled = recipe.scheme.block, recipe.scheme.row_scaled
        stochastic, given = self.rounding == "stochastic", self.scale is not None
        this = f"{format.name} with block={block!r}"
        if row_scaled and block != 16:
            _refuse(f"row_scaled applies to nvfp4 with block=16, not {this}")
        if given and block != "tensor" and not format.scaling.has_tensor_scale:
            _refuse(f"scale applies to nvfp4 and to block='tensor', not {this}")
        if given and (row_scaled or recipe.amax_epsilon or recipe.scale_rule == "pow2"):
            _refuse("scale replaces the computed scale: drop row_scaled, amax_epsilon and 'pow2'")
        if recipe.scale_rule == "mse" and (block != 16 or stochastic):
            _refuse("scale_rule='mse' needs block=16 and rounding='nearest'")
        if stochastic != (self.seed is not None):
            _refuse("rounding='stochastic' needs a seed, and a seed needs rounding='stochastic'")
        if self.groups is not None and isinstance(block, tuple):
            _refuse(f"groups does not apply to tiles, and block is {block}")

    def operands_for(self, x: Array) -> tuple[Array, ...]:
        return self._literals if is_compiling() else self._operands

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, so that a pickle outlives our private types."""
        state = {option.name: getattr(self, option.name) for option in fields(self) if option.init}
        _, _, state["groups"], _, _ = self._literals  # an array of counts keeps its dtype
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        Quantizer.__init__(self, **state)

    def __repr__(self) -> str:
        options = [
            f", {option.name}={getattr(self, option.name)!r}"
            for option in fields(self)
            if option.init and option.kw_only and not _is_default(self, option)
        ]
        return f"Quantizer({self.format!r}{''.join(options)})"


def _is_default(quantizer: Quantizer, option: Field[Any]) -> bool:
    value = getattr(quantizer, option.name)
    return value is None if option.default is None else value == option.default


def _refuse(reason: str) -> None:
    raise ValueError(f"Quantizer: {reason}")


def _scalar(name: str, value: Any, check: Callable[[Any], float]) -> Array | float | None:
    """A number from the host that passed `check`, or a 0-d array that cannot be read here."""
    if value is None or (is_compiling() and isinstance(value, np.ndarray)):
        return value
    if not isinstance(value, (int, float, complex, str, np.generic)):
        array = as_array("Quantizer", name, value)
        if spec_of(array).shape:
            _refuse(f"{name} must be a number or a 0-d array, not {spec_of(array)}")
        kind = kind_of(array)
        if kind.device(array) != HOST or kind.needs_gradient(array):
            return array
        value = to_host(array)[()]
    return check(value)


def _as_operand(value: Any, dtype: DType) -> Array | None:
    return np.array(value, dtype) if isinstance(value, int | float) else value


def _host_scale(scale: Any) -> float:
    if checks.finite("Quantizer", "scale", scale) < SMALLEST_SCALE:
        _refuse(f"scale must be at least 2^-126, not {scale!r}")
    return float(scale)


def _host_seed(seed: Any) -> int:
    if not 0 <= checks.integer("Quantizer", "seed", seed) < 2**64:
        _refuse(f"seed must be from 0 to 2^64 - 1, not {seed!r}")
    return int(seed)


def as_counts(function: str, groups: Any) -> Array | None:
    if groups is None:
        return None
    counts = as_array(function, "groups", groups, INT64)
    with checks.blame(function):
        GROUPS.check(spec_of(counts))
        if len(spec_of(counts).shape) != 1:
            raise ValueError(f"groups must be a 1-D list of row counts, not {spec_of(counts)}")
    return counts
