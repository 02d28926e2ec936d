"""The infos of several shards as one dict of batches. `parts` has each shard's slice of the rows."""

from __future__ import annotations

from functools import partial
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
    """Final observations that come as a whole batch, as ALE's do, stay so unless another shard's come as objects."""
    given = [(info, part) for info, part in zip(infos, parts, strict=True) if info.get("final_obs") is not None]
    has_objects = any(_are_objects(info["final_obs"]) for info, _ in given)
    for info, part in given if has_objects or any("_final_obs" in info for info in infos) else ():
        info.setdefault("_final_obs", ended[part])
    if has_objects or not given:
        for info, _ in given:
            info["final_obs"] = as_objects(tree, info["final_obs"], info["_final_obs"])
        return _join_infos(infos, parts, [True] * len(infos))
    finals = [info.pop("final_obs", None) for info in infos]
    finals = [
        map_rows(tree, itemgetter(part), observations) if own is None else own
        for own, part in zip(finals, parts, strict=True)
    ]
    whole = map_rows(tree, partial(_concatenate, parts), *finals)
    return {"final_obs": whole, **_join_infos(infos, parts, [True] * len(infos))}


def _are_objects(finals: Any) -> bool:
    return isinstance(finals, list) or getattr(finals, "dtype", None) == "O"


def as_objects(tree: Tree, finals: Any, ended: NDArray[np.bool_]) -> NDArray[Any]:
    """Final observations in Gymnasium's form."""
    if _are_objects(finals):
        return np.fromiter(finals, object) if isinstance(finals, list) else finals
    return np.fromiter(
        (map_rows(tree, itemgetter(i), finals) if each else None for i, each in enumerate(ended)), object
    )


def _concatenate(parts: list[slice], *batches: Any) -> Any:
    if not all(map(_has_rows, batches, parts)):
        raise ValueError('A shard\'s `infos["final_obs"]` must have a row for each of its environments, ended or not.')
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
    given = [(info[key], part) for info, part in zip(infos, parts, strict=True) if key in info]
    if all(type(own) is tuple and len(own) == len(given[0][0]) and _are_batches(own, part) for own, part in given):
        members = [dict(enumerate(info.get(key, ()))) for info in infos]
        return tuple(_join_key(i, members, parts, within) for i in range(len(given[0][0])))
    has_rows = all(_has_rows(own, part) or isinstance(own, dict) for own, part in given)
    batches = [_as_batch(own, part.stop - part.start, has_rows) for own, part in given]
    dtype = common_dtype(batches, 1)
    shape = (parts[-1].stop, *(() if dtype is None else batches[0].shape[1:]))
    joined = np.empty(shape, object) if dtype is None or dtype == "O" else np.zeros(shape, dtype)
    for batch, (_, part) in zip(batches, given, strict=True):
        joined[part] = np.fromiter(batch, object) if dtype is None else batch
    return joined


def _has_rows(value: Any, part: slice) -> bool:
    return (isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0) and len(value) == part.stop - part.start


def _are_batches(members: tuple[Any, ...], part: slice) -> bool:
    return all(isinstance(each, np.ndarray) and _has_rows(each, part) for each in members)


def _as_batch(value: Any, size: int, has_rows: bool) -> NDArray[Any]:
    """What has no row for each environment is about the whole shard, and each of its rows gets it."""
    if not has_rows:
        return merge({0: value}, 1).repeat(size, axis=0)
    if isinstance(value, dict):  # where another shard has no dict
        value = [pick_rows(value, row, size) for row in range(size)]
    if isinstance(value, np.ndarray):
        return value if type(value) is np.ndarray else np.fromiter(value, object)  # a subclass may have more to it
    return merge(dict(enumerate(value)), size)
