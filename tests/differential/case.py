"""What a check is handed: its random choices, and the means to call an op on a back end."""

import numpy as np

from cuquant import QuantizedArray
from cuquant.core.arrays import FLOAT16
from cuquant.cuda.runtime.plan import TURING
from cuquant.interop import to_host as host
from tests.differential.draws import BUDGETS, Draws
from tests.differential.memory import Placed, nans
from tests.support.helpers import HALF_DTYPES
from tests.support.sketch import H100

FAMILY = 100  # case numbers
MARGIN = 256  # bytes on each side of an operand


class Case:
    """Draw from `family` what selects a kernel, and from `draws` all else."""

    def __init__(self, seed, number, turn, larger=1, margin=MARGIN):
        self.family = Draws(f"{seed} family {number // FAMILY}")
        self.draws = Draws(f"{seed} case {number}")
        # NaN in every float type, or a finite value, since some results are rightly NaN.
        self.stale_byte = self.draws.among(0xFF, 0xFF, 0x5A)
        self.backend = None
        self.calls = []  # in words, for the report of a failure
        self.larger = larger
        self._turn, self._margin = turn + seed, margin
        self._placed = {}

    def in_turn(self, options):
        """The families of an op take turns, so that a short run still meets every option."""
        return list(options)[self._turn % len(options)]

    @property
    def is_turing(self):
        return getattr(self.backend, "device", H100).architecture == TURING

    def mma_dtype(self):
        """For an operand of the tensor cores."""
        dtype = self.family.choice(HALF_DTYPES)
        return FLOAT16 if self.is_turing else dtype

    def budget(self, budgets=BUDGETS):
        return min(self.draws.weighted(budgets) * self.larger, max(budgets))

    def put(self, array):
        """A copy on the back end, in a random view. None stays None."""
        if array is None:
            return None
        if isinstance(array, QuantizedArray):
            return array.map(self.put)
        placed = Placed(self.backend, self.draws, np.asarray(array), self._margin)
        self._placed[id(placed.array)] = placed
        return placed.array

    def out(self, like, *reusable):
        """None, or a stale array with the spec of `like`, or one of the `reusable` operands."""
        if self.draws.chance(0.6):
            return None
        if isinstance(like, QuantizedArray):
            return like.map(lambda part: self._stale(part, part is like.zero_points))
        fitting = [
            array
            for array in reusable
            if (array.shape, array.dtype) == (like.shape, like.dtype)
            and not self._placed[id(array)].is_broadcast
        ]
        if fitting and self.draws.chance(0.5):
            return self.draws.choice(fitting)
        return self._stale(like)

    def _stale(self, like, holds_zero_points=False):
        byte = self.stale_byte % 16 if holds_zero_points else self.stale_byte  # or it is refused
        return self.put(nans(like.shape, like.dtype, byte))

    def run(self, function, *arguments, **options):
        """What `function` returns, copied to the host."""
        words = [*map(self._describe, arguments)]
        words += [f"{name}={self._describe(value)}" for name, value in options.items()]
        self.calls.append(f"{function.__name__}({', '.join(words)})")
        results = function(*arguments, **options)
        several = isinstance(results, tuple | list)
        if options.get("out") is not None:
            assert (results[0] if several else results) is options["out"], "out is not returned"
        return [*map(self._fetch, results)] if several else self._fetch(results)

    def _fetch(self, array):
        if isinstance(array, QuantizedArray):
            return array.map(self._fetch)
        return self._placed[id(array)].fetch() if id(array) in self._placed else host(array)

    def _describe(self, value):
        if id(value) in self._placed:
            return self._placed[id(value)].description
        return getattr(value, "name", None) or repr(value)[:300]
