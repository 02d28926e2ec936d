"""Shards for the tests, and the rows of their results."""

from functools import partial
from itertools import accumulate, pairwise

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

SIZES = (2, 1, 3)


def cartpoles(size):
    return gymnasium.make_vec("CartPole-v1", size, "vector_entry_point", max_episode_steps=6)


def pongs(size, mode):
    from ale_py.vector_env import AtariVectorEnv

    options = {"img_height": 8, "img_width": 8, "noop_max": 2, "use_fire_reset": False, "num_threads": 1}
    return AtariVectorEnv("pong", size, max_num_frames_per_episode=20, autoreset_mode=mode, **options)


def synced(env_fns, sizes=SIZES, **options):
    """Functions that make shards of these single environments."""
    return [partial(SyncVectorEnv, env_fns[a:b], **options) for a, b in pairwise([0, *accumulate(sizes)])]


class Clocks(VectorEnv):
    """A batched simulator that reuses its arrays. Row `i` counts steps from its seed, in episodes of `i + 2`.

    `results` replace those of a step by name, and a function among them is called first.
    """

    def __init__(self, size, mode=AutoresetMode.NEXT_STEP, honours_mask=True, width=2, **results):
        self.num_envs, self.metadata, self.mode = size, {"autoreset_mode": mode}, mode
        self.single_observation_space, self.single_action_space = spaces.Box(0, 1e6, (width,)), spaces.Discrete(100)
        self.observation_space = batch_space(self.single_observation_space, size)
        self.action_space = batch_space(self.single_action_space, size)
        self.honours_mask, self.results, self.actions = honours_mask, results, []
        self.state, self.ended = np.zeros((width, size), np.float32), np.zeros(size, bool)

    def reset(self, *, seed=None, options=None):
        self.last_seed, self.last_options = seed, options
        rows = (options or {}).get("reset_mask", slice(None)) if self.honours_mask else slice(None)
        self.state[1:, rows], self.ended[rows] = 0, False
        if isinstance(seed, int):
            self.state[0, rows] = (seed + np.arange(self.num_envs))[rows]
        return self.state.T, {}

    def step(self, actions):
        self.actions.append(actions)
        is_reset, infos = self.ended & (self.mode is AutoresetMode.NEXT_STEP), {}
        self.state[1:] = np.where(is_reset, 0, self.state[1:] + 1)
        self.ended[:] = self.state[1] >= np.arange(self.num_envs) + 2
        if self.mode is AutoresetMode.SAME_STEP and self.ended.any():
            infos["final_obs"] = self.state.T.copy()
            self.state[1:, self.ended] = 0
        own = {"obs": self.state.T, "rewards": 1 - is_reset, "terminations": self.ended}
        results = {**own, "truncations": np.zeros(self.num_envs, int), "infos": infos, **self.results}
        return tuple(result() if callable(result) else result for result in results.values())


def clocks(sizes=SIZES, **options):
    return [partial(Clocks, size, **options) for size in sizes]


def row_infos(infos, count):
    """For each row, the entries that the masks give it."""
    rows = [{} for _ in range(count)]
    for key in sorted(infos.keys() - {f"_{key}" for key in infos}):
        values = row_infos(infos[key], count) if isinstance(infos[key], dict) else infos[key]
        assert len(values) == count
        for row in np.flatnonzero(infos.get(f"_{key}", np.ones(count))):
            rows[row][key] = values[row]
    return rows
