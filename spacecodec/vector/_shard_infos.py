"""The infos of several shards as one dict of batches. `parts` has each shard's slice of the rows."""

from __future__ import annotations

from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecodec._codec.node import Tree
from spacecodec._codec.take import map_rows
from spacecodec._engine import common_dtype, merge
from spacecodec.vector.base.steps import pick_rows

Infos = list[dict[Any, Any]]


def join_results(infos: Infos, parts: list[slice], tree: Tree, observations: Any, ended: Any) -> dict[Any, Any]:
    """Final observations that come as a whole batch with no mask, as ALE's do, stay so unless others have a mask."""
    bare = [(info, part) for info, part in zip(infos, parts, strict=True) if "_final_obs" not in info]
    given = [info["final_obs"] for info, _ in bare if "final_obs" in info]
    if given and len(bare) == len(infos) and not any(getattr(batch, "dtype", None) == "O" for batch in given):
        batches = [info.pop("final_obs", map_rows(tree, itemgetter(part), observations)) for info, part in bare]
        return {**_join_infos(infos, parts, [True] * len(infos)), "final_obs": map_rows(tree, _concatenate, *batches)}
    for info, part in bare:
        info.update(final_infos(tree, info["final_obs"], ended[part]) if "final_obs" in info else {})
    return _join_infos(infos, parts, [True] * len(infos))


def final_infos(tree: Tree, batch: Any, ended: NDArray[np.bool_]) -> dict[str, Any]:
    """Final observations in Gymnasium's form."""
    finals = batch if getattr(batch, "dtype", None) == "O" else np.empty(len(ended), object)
    for row in () if finals is batch else np.flatnonzero(ended):
        finals[row] = map_rows(tree, itemgetter(row), batch)
    return {"final_obs": finals, "_final_obs": ended}


def _concatenate(*batches: Any) -> Any:
    return np.concatenate(batches) if hasattr(batches[0], "ndim") else list(chain(*batches))


def _join_infos(infos: Infos, parts: list[slice], within: list[Any]) -> dict[Any, Any]:
    """A key that only some rows have gets a mask. A shard that gives none has it in the rows `within` its dict."""
    keys = dict.fromkeys(chain(*infos))
    for key in keys.keys() - {f"_{key}" for key in keys}:
        if f"_{key}" in keys or not all(key in info for info in infos):
            for info, part, rows in zip(infos, parts, within, strict=True):
                if key in info and f"_{key}" not in info:
                    info[f"_{key}"] = np.broadcast_to(rows, part.stop - part.start)
    return {key: _join_key(key, infos, parts, within) for key in dict.fromkeys(chain(*infos))}


def _join_key(key: Any, infos: Infos, parts: list[slice], within: list[Any]) -> Any:
    if all(isinstance(info.get(key, {}), dict) for info in infos):
        within = [info.get(f"_{key}", rows) for info, rows in zip(infos, within, strict=True)]
        return _join_infos([info.get(key, {}) for info in infos], parts, within)
    given = [(_as_batch(info[key], part), part) for info, part in zip(infos, parts, strict=True) if key in info]
    dtype, size = common_dtype([batch for batch, _ in given], 1), parts[-1].stop
    shape = (size,) if dtype is None else (size, *given[0][0].shape[1:])
    joined = np.empty(shape, object) if dtype is None or dtype == "O" else np.zeros(shape, dtype)
    for batch, part in given:
        joined[part] = np.fromiter(batch, object, len(batch)) if dtype is None else batch
    return joined


def _as_batch(value: Any, part: slice) -> NDArray[Any]:
    """What has no row for each environment is about the whole shard, and each of its rows gets it."""
    size = part.stop - part.start
    if isinstance(value, np.ndarray) and value.shape[:1] == (size,):
        return value
    if isinstance(value, dict):  # where another shard has no dict
        value = [pick_rows(value, row, size) for row in np.arange(size)]
    if isinstance(value, (list, tuple)) and len(value) == size:
        return merge(dict(enumerate(value)), size)
    return merge({0: value}, 1).repeat(size, axis=0)
