"""Numbers that NumPy cannot convert unaided, such as those in an array of Python objects."""

from __future__ import annotations

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecodec._codec.messages import Path, misfit, show, wrong_number
from spacecodec._wire.tensors import is_tensor, to_numpy


def exact_array(value: Any, dtype: np.dtype[Any], path: Path) -> NDArray[Any]:
    """Convert `value` one element at a time, where converting it whole could round or accept a non-number."""
    items = np.asarray(_unwrap(value), dtype=object)
    numbers = [_exact_number(item, dtype, path) for item in items.flat]
    return np.array(numbers, dtype).reshape(items.shape)


def _unwrap(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_unwrap(item) for item in value]
    return to_numpy(value) if is_tensor(value) else value


def _exact_number(item: Any, dtype: np.dtype[Any], path: Path) -> Any:
    if isinstance(item, np.ndarray) or is_tensor(item):
        item = to_numpy(item)[()]
    if isinstance(item, np.generic) and item.dtype.kind in "biuf":
        item = item.item()
    if not isinstance(item, (Real, Decimal)) or isinstance(item, np.timedelta64):
        raise misfit(path, f"real numbers for {dtype}", show(item))
    number: Any = item
    try:
        if dtype.kind == "f":
            return dtype.type(number)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if int(number) == number and low <= int(number) <= high:
            return int(number)
    except (ValueError, OverflowError):  # NaN, an infinity, or an integer beyond any float
        pass
    raise wrong_number(path, dtype, item)
