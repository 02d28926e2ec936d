"""A batch of results with the environments that they are from, and the picking of its rows."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spacecodec._engine import RowKind


class _Fields(NamedTuple):
    observations: Any
    rewards: NDArray[np.float64]
    terminations: NDArray[np.bool_]
    truncations: NDArray[np.bool_]
    infos: dict[str, Any]
    env_ids: NDArray[np.int64]


class Steps(_Fields):
    """What `recv` returns: a named tuple of the five results of `step`, and of whose they are.

    Row `i` of `observations`, `rewards`, `terminations`, `truncations` and `infos` is from environment `env_ids[i]`.
    `is_first` and `is_transition` say what each row is. They are attributes and not fields, so it unpacks into six.
    """

    @cached_property
    def _row_kinds(self) -> NDArray[np.uint8]:
        raise AttributeError("A Steps that was built from its six fields has no flags. To change one, use `_replace`.")

    @cached_property
    def is_first(self) -> NDArray[np.bool_]:
        """For each row, whether its observation opens an episode."""
        return has_kind(self._row_kinds, RowKind.IS_FIRST)

    @cached_property
    def is_transition(self) -> NDArray[np.bool_]:
        """For each row, whether the environment took its action, so that the reward and the flags are the answer."""
        return has_kind(self._row_kinds, RowKind.IS_TRANSITION)

    def _replace(self, /, **changes: Any) -> Steps:
        """A copy with other values for some fields, or for `is_first` or `is_transition`."""
        flags = {name: changes.pop(name) for name in ("is_first", "is_transition") if name in changes}
        steps = super()._replace(**changes)
        vars(steps).update(vars(self), **flags)
        return steps

    __replace__ = _replace


def has_kind(row_kinds: Any, kind: RowKind) -> NDArray[np.bool_]:
    return np.bitwise_and(np.frombuffer(row_kinds, np.uint8), int(kind)).astype(bool)


def pick_rows(batch: Any, rows: NDArray[np.intp] | int, count: int) -> Any:
    """Those rows of a batch that has `count`. What is no such batch, as an info may be, stays whole."""
    if isinstance(batch, dict):
        return {key: pick_rows(member, rows, count) for key, member in batch.items()}
    if isinstance(batch, list) and len(batch) == count:
        return batch[rows] if isinstance(rows, int) else [batch[row] for row in rows]
    return batch[rows] if getattr(batch, "shape", ())[:1] == (count,) else batch


def unbatched(infos: Any, count: int, is_ours: bool) -> list[dict[str, Any]]:
    """Each environment's own dict, with the keys that the masks give it.

    In our infos, an environment's own `_x` has a mask of its own, and takes the place of that of `x`. In Gymnasium's
    it is lost.
    """
    if isinstance(infos, list):
        return [dict(info) for info in infos]
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    masks = {name for key in infos if (name := f"_{key}") in infos and not (is_ours and f"_{name}" in infos)}
    for key, batch in infos.items():
        if key in masks:
            continue
        values, mask = _values(batch, count, is_ours), infos[f"_{key}"] if f"_{key}" in masks else None
        for row in range(count) if mask is None else np.flatnonzero(mask).tolist():
            rows[row][key] = values[row]
    return rows


def _values(batch: Any, count: int, is_ours: bool) -> Any:
    if isinstance(batch, dict):
        return unbatched(batch, count, is_ours)
    if isinstance(batch, np.ndarray) and batch.ndim == 1:
        return batch.tolist()  # Python's numbers, as most environments gave them
    return batch if isinstance(batch, (list, tuple)) or np.ndim(batch) > 0 else [batch] * count
