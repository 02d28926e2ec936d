"""Values that NumPy cannot convert unaided: tensors, and arrays of Python objects.

A tensor can only exist once its library is loaded, so `sys.modules` is asked and nothing is imported.
"""

from __future__ import annotations

import sys
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecodec._messages import Path, misfit, show, wrong_number


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: object) -> bool:
    return is_torch(value) or isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def to_numpy(value: Any) -> NDArray[Any]:
    """Like `np.asarray`, but also for tensors that need gradients, sit on a device or have a dtype NumPy lacks."""
    if is_torch(value):
        try:
            return np.asarray(value.numpy(force=True))
        except TypeError:
            return np.asarray(value.float().numpy(force=True))
    if isinstance(value, (list, tuple)):
        return np.asarray([to_numpy(item) for item in value])
    array = np.asarray(value)
    is_extension = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)  # bfloat16 and its kin
    return array.astype(np.float32) if is_extension else array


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
