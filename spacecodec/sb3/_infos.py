"""Gymnasium's batched infos, as the dict for each environment that Stable-Baselines3 has."""

from __future__ import annotations

from typing import Any

import numpy as np

from spacecodec.vector.base.layer import Env, is_from_a_library, layers


class LastInfos:
    """Parts the infos of a row that ended an episode, which mix three things.

    `final_info` is the last step's. Beside it lie the next episode's first info, and what vector wrappers say of the
    last step, such as its return. The keys of the libraries' wrappers are known. Those of a user's are taken to be the
    ones that no `reset` has given.
    """

    def __init__(self, envs: Env) -> None:
        wrappers = list(layers(envs))[:-1]
        self.stats_keys = {vars(each)["_stats_key"] for each in wrappers if "_stats_key" in vars(each)}
        self._has_own_wrapper = not all(is_from_a_library(type(each)) for each in wrappers)
        self._reset_keys: set[Any] = set()

    def note_reset(self, infos: list[dict[str, Any]]) -> None:
        self._reset_keys.update(*infos)

    def split(self, mixed: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The info of the last step, and that of the reset."""
        if "final_obs" not in mixed:
            raise ValueError("An episode has ended with no `final_obs` in its infos, as same-step autoreset must give.")
        last = {"terminal_observation": mixed.pop("final_obs")}
        if "final_info" not in mixed:  # as in ALE's own vector environment
            return {**mixed, **last}, mixed
        last.update(mixed.pop("final_info"))
        for key in list(mixed):
            if key in self.stats_keys and key in last:
                raise ValueError(
                    f"The infos already have the key {key!r}. Record episodes once, or give a `stats_key`."
                )
            if key in self.stats_keys or (self._has_own_wrapper and key not in self._reset_keys and key not in last):
                last[key] = mixed.pop(key)
        return last, mixed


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
