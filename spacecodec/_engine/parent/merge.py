"""The batch of an info whose values differ in type or shape, or are not numbers. Nothing may be lost."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def objects(values: dict[int, Any], rows: int) -> NDArray[Any]:
    batch = np.empty(rows, object)
    for row, value in values.items():
        batch[row] = value
    return batch


def merge(values: dict[int, Any], rows: int) -> NDArray[Any]:
    """`values` maps each row that has the info to its value."""
    first = next(iter(values.values()))
    if not _is_stackable(first) or not all(_is_stackable(v) or type(v) is np.bool_ for v in values.values()):
        return objects(values, rows)
    arrays = {row: np.asarray(value) for row, value in values.items()}
    dtype = _common_dtype({array.dtype for array in arrays.values()})
    shapes = {array.shape for array in arrays.values()}
    if dtype is None or len(shapes) > 1 or not all(_holds(dtype, array) for array in arrays.values()):
        return objects(values, rows)
    if dtype.kind == "O" and not isinstance(first, np.ndarray):  # an integer past 64 bits
        return objects(values, rows)
    batch = np.zeros((rows, *shapes.pop()), dtype)
    for row, array in arrays.items():
        batch[row, ...] = array
    return batch


def _is_stackable(value: object) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, (np.number, np.ndarray))


def _common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any] | None:
    if len(dtypes) == 1:
        return dtypes.pop()
    kinds = {dtype.kind for dtype in dtypes}
    return np.result_type(*dtypes) if kinds <= set("biufc") or kinds in ({"U"}, {"S"}) else None


def _holds(dtype: np.dtype[Any], array: NDArray[Any]) -> bool:
    """Promotion is exact, except from a 64-bit integer to a float."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or dtype.kind not in "fc":
        return True
    return bool(array.astype(dtype).tolist() == array.tolist())
