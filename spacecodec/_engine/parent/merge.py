"""The batch of an info whose values differ in type or shape, or are not numbers. Nothing may be lost."""

from __future__ import annotations

from collections.abc import Collection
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
    dtype = common_dtype(arrays.values())
    if dtype is None or (dtype.kind == "O" and not isinstance(first, np.ndarray)):  # as for an integer past 64 bits
        return objects(values, rows)
    batch = np.zeros((rows, *np.shape(first)), dtype)
    for row, array in arrays.items():
        batch[row, ...] = array
    return batch


def _is_stackable(value: object) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, (np.number, np.ndarray))


def common_dtype(arrays: Collection[NDArray[Any]], axis: int = 0) -> np.dtype[Any] | None:
    """That of one array which can hold them all with no value changed, if they have one shape from `axis` on."""
    dtypes = {array.dtype for array in arrays}
    if len({array.shape[axis:] for array in arrays}) > 1:
        return None
    if len(dtypes) == 1:
        return dtypes.pop()
    kinds = {dtype.kind for dtype in dtypes}
    dtype = np.result_type(*dtypes) if kinds <= set("biufc") or kinds in ({"U"}, {"S"}) else None
    return dtype if dtype is not None and all(_holds(dtype, array) for array in arrays) else None


def _holds(dtype: np.dtype[Any], array: NDArray[Any]) -> bool:
    """Promotion is exact, except from a 64-bit integer to a float."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or dtype.kind not in "fc":
        return True
    return bool(array.astype(dtype).tolist() == array.tolist())
