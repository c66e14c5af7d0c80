"""A module an op family, each with `cases()`."""

import importlib
import pkgutil

from bench.harness import Case


def all_cases() -> list[Case]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in names for case in importlib.import_module(name).cases()]
