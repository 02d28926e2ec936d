"""A small PettingZoo environment, and the plain loop that is the oracle for any."""

from copy import deepcopy
from functools import partial

import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from spacecodec import take
from spacecodec.pettingzoo import ParallelVectorEnv
from tests.helpers import concatenate

in_process = partial(ParallelVectorEnv, num_workers=0)
BOX = spaces.Box(1, 9, (2,))


class Colony(pettingzoo.ParallelEnv):
    """Agents are born and die at random, and some are born again. It reuses its dicts and its list of agents."""

    metadata = {"name": "colony", "render_modes": ["ansi"]}
    render_mode = "ansi"
    state_space = spaces.Box(0, 99, (2,), np.int64)

    def __init__(self, space=BOX, names=("worker_2", "worker_10", "queen"), length=6):
        self.possible_agents, self.agents, self.length = list(names), [], length
        self.spaces = {agent: deepcopy(space) for agent in names}
        self.random, self.infos, self.note, self.trap = np.random.default_rng(), {}, None, None

    def observation_space(self, agent):
        return self.spaces[agent]

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.last_seed, self.last_options, self.time = seed, options, 0
        if seed is not None:
            self.random = np.random.default_rng(seed)
            for number, space in enumerate(self.spaces.values()):
                space.seed(seed * 10 + number)
        self.agents[:] = self.possible_agents[: self.random.integers(1, 3)]
        return self._observe(self.agents, {})

    def step(self, actions):
        trap, self.trap = self.trap, None
        trap and trap()
        assert list(actions) == self.agents != []
        self.time += 1
        born = [agent for agent in self.possible_agents if agent not in actions and self.random.random() < 0.25]
        present = [*actions, *born]
        terminations = {agent: agent in actions and self.random.random() < 0.2 for agent in present}
        truncations = {agent: self.time >= self.length or self.random.random() < 0.1 for agent in present}
        self.agents[:] = [agent for agent in present if not (terminations[agent] or truncations[agent])]
        observations, infos = self._observe(present, actions)
        return observations, {agent: actions.get(agent, 0) + 0.5 for agent in present}, terminations, truncations, infos

    def state(self):
        return np.array([self.time, len(self.agents)])

    def render(self):
        return f"time {self.time}"

    def _observe(self, present, actions):
        self.infos.clear()
        self.infos.update({agent: {"action_mask": np.int8(self.random.random(5) < 0.5)} for agent in present})
        for agent, action in actions.items():
            self.infos[agent]["did"] = action
        self.infos["weather"] = self.time / 2
        return {agent: self.spaces[agent].sample() for agent in present}, self.infos


class Staggered(pettingzoo.ParallelEnv):
    """`a` sees 10 plus the time and is truncated at 3, `b` 20 plus it and is truncated at 1. `c` never comes."""

    metadata = {"name": "relay"}
    possible_agents = ["a", "b", "c"]

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["a", "b"], 0
        return self._observe(self.agents), {}

    def step(self, actions):
        self.time += 1
        truncations = {agent: self.time == {"a": 3, "b": 1}[agent] for agent in actions}
        self.agents = [agent for agent in actions if not truncations[agent]]
        return self._observe(actions), dict.fromkeys(actions, 1), dict.fromkeys(actions, False), truncations, {}

    def _observe(self, agents):
        return {agent: np.float32([{"a": 10, "b": 20}[agent] + self.time]) for agent in agents}


def blank(space):
    """Zeros, but a discrete space's first member where 0 is none."""
    if isinstance(space, spaces.Dict):
        return {key: blank(member) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(blank, space))
    zeros = np.zeros(space.shape, space.dtype)
    return space.start if isinstance(space, spaces.Discrete) and zeros not in space else nearest(space, zeros)


def nearest(space, zeros):
    if not isinstance(space, spaces.MultiDiscrete):
        return zeros
    has_zero = [0 in range(start, start + size) for start, size in zip(space.start.flat, space.nvec.flat, strict=True)]
    return np.where(np.reshape(has_zero, space.shape), zeros, space.start)


class PlainLoop:
    """What ParallelVectorEnv must return, worked out one environment and one agent at a time."""

    def __init__(self, env_fns, autoreset_mode, state):
        self.envs, self.mode, self.has_state = [env_fn() for env_fn in env_fns], AutoresetMode(autoreset_mode), state
        self.agents = self.envs[0].possible_agents
        self.space = spaces.Dict([(agent, self.envs[0].observation_space(agent)) for agent in self.agents])
        self.blank = blank(self.space)
        self.last, self.left_with = [None] * len(self.envs), [{} for _ in self.envs]

    def reset(self, seed=None, mask=None):
        mask = [True] * len(self.envs) if mask is None else mask
        rows = [
            self._reset(i, seed and seed + i) if chosen else {**self.last[i], "info": {}}
            for i, chosen in enumerate(mask)
        ]
        observations, *_, infos = self._batch(rows)
        return observations, infos

    def step(self, actions, env_ids=None):
        env_ids = range(len(self.envs)) if env_ids is None else env_ids
        return self._batch([self._step(i, {a: actions[a][row] for a in actions}) for row, i in enumerate(env_ids)])

    def _reset(self, i, seed=None):
        observations, info = self.envs[i].reset(seed=seed)
        self.left_with[i] = {}
        return self._row(i, observations, {}, {}, {}, info)

    def _step(self, i, actions):
        env = self.envs[i]
        if self.last[i]["done"]:
            return self._reset(i)
        row = self._row(i, *env.step({agent: actions[agent] for agent in env.agents}))
        self.left_with[i].update({agent: row["observation"][agent] for agent in row["present"]})
        if row["done"] and self.mode is AutoresetMode.SAME_STEP:
            row["observation"].update(self.left_with[i])
            return {**self._reset(i), **{key: row[key] for key in ("outcome", "done")}, "final": row}
        return row

    def _row(self, i, observations, rewards, terminations, truncations, info):
        env = self.envs[i]
        self.last[i] = deepcopy(
            {
                "observation": {agent: observations.get(agent, self.blank[agent]) for agent in self.agents},
                "outcome": (dict(rewards), terminations, truncations),
                "info": info,
                "present": list(observations),
                "acting": env.agents,
                "done": not env.agents,
                "state": env.state() if self.has_state else None,
            }
        )
        return self.last[i]

    def _batch(self, rows):
        def by_agent(value_of, dtype, rows=rows):
            return {agent: np.array([value_of(row, agent) for row in rows], dtype) for agent in self.agents}

        batcher, infos = VectorEnv(), {}
        batcher.num_envs = len(rows)
        for number, row in enumerate(rows):
            if "final" in row:
                final = {"final_info": row["final"]["info"], "final_obs": self._cleaned(row["final"]["observation"])}
                infos = batcher._add_info(infos, final, number)
            infos = batcher._add_info(infos, row["info"], number)
        finals = [
            row.get("final", {"present": [], "state": 0 * row["state"] if self.has_state else None}) for row in rows
        ]
        for target, sources in [(infos, rows), *([(infos["final_info"], finals)] if "final_info" in infos else [])]:
            for agent in set(self.agents) - set(target):
                target.update({agent: {}, f"_{agent}": np.zeros(len(rows), bool)})
            target["present"] = by_agent(lambda row, agent: agent in row["present"], bool, sources)
            if self.has_state:
                target["state"] = np.stack([row["state"] for row in sources])
        infos["acting"] = by_agent(lambda row, agent: agent in row["acting"], bool)
        infos["done"] = np.array([row["done"] for row in rows])
        outcomes = [
            by_agent(lambda row, agent, part=part: row["outcome"][part].get(agent, 0), dtype)
            for part, dtype in enumerate([float, bool, bool])
        ]
        return concatenate(self.space, [row["observation"] for row in rows]), *outcomes, infos

    def _cleaned(self, observation):
        return take(self.space, concatenate(self.space, [observation]), 0)


def sorted_keys(value):
    """For infos, whose order of keys is not promised."""
    return {key: sorted_keys(value[key]) for key in sorted(value, key=str)} if isinstance(value, dict) else value
