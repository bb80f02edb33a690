"""Checks on the numbers that a user gives the loader."""

import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from corpus_cli.core.errors import UsageError
from corpus_cli.core.settings import require

T = TypeVar("T")
MAX_SIZE = 2**31 - 1  # Of a row in ids, and of a step in rows.
MAX_WEIGHT = 1e200  # Converting it to rows must not overflow a float.


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # A step from a checkpoint may be a tensor.
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    require(is_whole and value >= least, f"{name} must be a whole number of at least {least}, not {value!r}")
    require(value <= most, f"{name} must be at most {most:,}, not {value!r}")
    return int(value)


def by_steps(name: str, given: Mapping[Any, T]) -> dict[int, T]:
    """Values by step. JSON and TOML have only strings as keys, so "1000" is a step too."""
    found: dict[int, T] = {}
    for key, value in given.items():
        is_digits = isinstance(key, str) and re.fullmatch(r"[0-9](_?[0-9]){0,30}", key)
        step = whole_number(f"a step in {name}", int(key) if is_digits else key, 0)
        require(step not in found, f"{name} gives step {step} twice; keep one")
        found[step] = value
    return found


def weight_of(name: str, value: Any) -> float:
    number: Any = value if isinstance(value, Integral) else float(value) if isinstance(value, Real) else math.nan
    if not 0 <= number <= MAX_WEIGHT:
        raise UsageError(f"{name} must be 0 or more, up to {MAX_WEIGHT:g}, not {value!r}")
    return float(value)
