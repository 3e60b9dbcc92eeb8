"""Checks of numeric parameters, each with a message that names the parameter and its value."""

import math
from numbers import Integral, Real
from typing import Any

from halluscope.errors import InputError


def require_integer(name: str, value: Any, *, minimum: int, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def require_finite(name: str, value: Any, *, positive: bool = False) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or (positive and value <= 0):
        raise InputError(f"{name} must be a {'positive' if positive else 'finite'} number, got {value!r}.")
