"""Checks of the arguments that are not arrays. Errors name the function, the value and the rule."""

import math
import numbers
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cuquant.core.arrays import BFLOAT16, DTYPES_BY_NAME, VALUE_DTYPES, DType
from cuquant.core.compiling import is_compiling

FLOAT32_MAX = float(np.finfo(np.float32).max)
_DTYPES_BY_NUMBER = {dtype.num: dtype for dtype in VALUE_DTYPES}
_DTYPES_BY_TYPE = {dtype.type: dtype for dtype in VALUE_DTYPES}


@contextmanager
def blame(function: str) -> Iterator[None]:
    """Put the public function's name in front of any complaint about an argument."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{function}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{function}: {error}") from None


def either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def flag(function: str, name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    raise TypeError(f"{function}: {name} must be True or False, not {value!r}")


def integer(function: str, name: str, value: object) -> int:
    if type(value) is int:
        return value
    if isinstance(value, np.integer):
        return int(value)
    raise TypeError(f"{function}: {name} must be an integer, not {value!r}")


def finite(function: str, name: str, value: Any) -> float:
    """A real number that float32 can hold."""
    if type(value) is not float:
        if is_compiling() and isinstance(value, np.ndarray):  # how it sees a NumPy scalar
            return float(value.item())
        if isinstance(value, bool) or not isinstance(value, numbers.Real | BFLOAT16.type):
            raise TypeError(f"{function}: {name} must be a number, not {value!r}")
        value = math.inf if isinstance(value, int) and abs(value) >= 2**128 else float(value)
    if not abs(value) <= FLOAT32_MAX:
        raise ValueError(f"{function}: {name} must be finite in float32, not {value!r}")
    return value + 0.0  # -0.0 would find the plans cached for 0.0, so it becomes that


def non_negative(function: str, name: str, value: Any) -> float:
    if (number := finite(function, name, value)) < 0:
        raise ValueError(f"{function}: {name} must not be negative, and is {number}")
    return number


def choice(function: str, name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{function}: {name} must be {either(map(repr, choices))}, not {value!r}")
    return value


def value_dtype(function: str, dtype: Any) -> DType:
    """float32, float16 or bfloat16, as NumPy, torch or JAX spells it."""
    if isinstance(dtype, np.dtype):
        found = _DTYPES_BY_NUMBER.get(dtype.num)
    elif isinstance(dtype, type):
        found = _DTYPES_BY_TYPE.get(dtype) or DTYPES_BY_NAME.get(dtype.__name__)
    else:
        found = DTYPES_BY_NAME.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise TypeError(f"{function}: dtype must be {either(VALUE_DTYPES)}, not {dtype!r}")
    return found


def axis_index(axis: int, ndim: int) -> int:
    """`axis` counted from the front. A 0-d array counts as one of length 1."""
    rank = max(ndim, 1)
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for an array of {ndim} dimensions")
    return axis % rank


def length_at_most(name: str, length: int, limit: int) -> None:
    # A traced length is checked when the call runs: comparing it now would constrain the program.
    if isinstance(length, int) and length > limit:
        raise ValueError(f"{name} may be at most {limit}, not {length}")
