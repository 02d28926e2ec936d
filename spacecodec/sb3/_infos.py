"""The infos of a row that ends an episode, as Stable-Baselines3 has them."""

from __future__ import annotations

from typing import Any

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
