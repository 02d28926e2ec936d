"""The return, length and duration of each episode."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._numbers import count_steps
from spacecodec.wrappers._relay import Results
from spacecodec.wrappers._wrapper import PerEnvironment, Wrapper


class RecordEpisodeStatistics(Wrapper):
    """Reports each episode that ends, in the infos of that step.

    `infos[stats_key]` has the batches "r", "l" and "t": the return, the length and the seconds taken. The mask
    `infos[f"_{stats_key}"]` says which rows ended an episode. Where results are by agent, so is each of those batches.

    Attributes:
        return_queue, length_queue, time_queue: The same of the last `buffer_length` episodes.
        episode_count: How many episodes have ended.
        episode_returns, episode_lengths, episode_start_times: Those of each environment's current episode.
        prev_dones: Whether each environment's last row ended an episode.
    """

    episode_returns = PerEnvironment(np.float64)
    episode_lengths = PerEnvironment(np.int64)
    episode_start_times = PerEnvironment(np.float64)
    prev_dones = PerEnvironment(np.bool_)

    def __init__(self, env: Env, buffer_length: int = 100, stats_key: str = "episode") -> None:
        super().__init__(env)
        self._stats_key, self.episode_count = stats_key, 0
        self.episode_returns = self.episode_lengths = self.prev_dones = np.zeros(self.num_envs)
        self.episode_start_times = np.full(self.num_envs, time.perf_counter())
        self.return_queue: deque[Any] = deque(maxlen=buffer_length)
        self.length_queue: deque[np.int64] = deque(maxlen=buffer_length)
        self.time_queue: deque[np.float64] = deque(maxlen=buffer_length)

    def _update(self, results: Results) -> None:
        if (agents := self._relay.agents) is None:
            ended = count_steps(self, results)
        else:
            ended = _by_agent({agent: count_steps(self, results.of_agent(agent), agent) for agent in agents})
        if ended:
            results.infos = self._reported(results.infos, *ended)

    def _reported(self, infos: Any, episodes: dict[str, Any], mask: NDArray[np.bool_]) -> dict[str, Any]:
        key = self._stats_key
        if not isinstance(infos, dict):
            raise TypeError(f"{type(self).__name__} needs the infos as a dict. Put DictInfoToList outside it.")
        if key in infos or f"_{key}" in infos:
            raise ValueError(f"The infos already have the key {key!r}. Record episodes once, or give a `stats_key`.")
        returns, lengths, seconds = (_picked(episodes[name], mask) for name in "rlt")
        self.episode_count += len(lengths)
        self.return_queue.extend(returns)
        self.length_queue.extend(lengths)
        self.time_queue.extend(seconds)
        return {**infos, key: episodes, f"_{key}": mask}


def _by_agent(ended: dict[Any, Any]) -> tuple[dict[str, Any], Any] | None:
    """The agents' episodes end together. One that never acted has a length of 0."""
    if None in ended.values():
        return None
    episodes = {name: {agent: own[name] for agent, (own, _) in ended.items()} for name in "rlt"}
    return episodes, np.any([mask for _, mask in ended.values()], axis=0)


def _picked(batch: Any, mask: NDArray[np.bool_]) -> Any:
    if isinstance(batch, dict):
        return [{agent: own[row] for agent, own in batch.items()} for row in np.flatnonzero(mask)]
    return batch[mask]
