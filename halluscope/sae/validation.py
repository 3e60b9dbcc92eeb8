"""Checks of parameters, each with a message that names the parameter and its value."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from halluscope.errors import InputError


def require_integer(name: str, value: Any, *, minimum: int, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def require_finite(name: str, value: Any, *, positive: bool = False) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or (positive and value <= 0):
        raise InputError(f"{name} must be a {'positive' if positive else 'finite'} number, got {value!r}.")


def require_finite_list(name: str, values: Any) -> None:
    if np.ndim(values) != 1 or not len(values):
        raise InputError(f"{name} must be a non-empty list of numbers, got {values!r}.")
    for value in values:
        require_finite(f"Each of {name}", value)


def require_choice(name: str, value: Any, options: Collection[str | None]) -> None:
    if value not in options:
        raise InputError(f"{name} must be one of {', '.join(map(str, options))}, got {value!r}.")
