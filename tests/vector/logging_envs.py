"""Environments that log what they do. Every worker imports this, so it imports no test library."""

import json

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

from tests.envs import fail
from tests.systems import kill_self

AGENTS = ["stays", "leaves", "joins"]
FAIL, DIE = -1, -2
NUMBER = spaces.Box(-2, 2**30, (), np.int64)


class Logging(gymnasium.Env):
    """Logs each reset and step in a file, which outlives it. It observes the entry's number and pays the action."""

    observation_space = action_space = NUMBER

    def __init__(self, path, length):
        self.path, self.length = path, length

    def reset(self, *, seed=None, options=None):
        if options and options.get("fail"):
            fail()
        self.time = 0
        return self.log(action=None, acted=[]), {}

    def step(self, action):
        {FAIL: fail, DIE: kill_self}.get(int(action), int)()
        acted, self.time = self.acting(), self.time + 1
        return self.log(action=int(action), acted=acted), float(action), self.time >= self.length, False, {}

    def acting(self):
        return [] if self.time >= self.length else ["stays", "leaves" if self.time in (0, 3) else "joins"]

    def log(self, **entry):
        with open(self.path, "a") as file:
            print(json.dumps({**entry, "acting": self.acting()}), file=file)
        return len(entries(self.path))


class LoggingAgents(pettingzoo.ParallelEnv):
    """The same with three agents, of which two take turns to be absent."""

    metadata, possible_agents = {}, AGENTS

    def __init__(self, path, length):
        self.logging = Logging(path, length)

    def observation_space(self, agent):
        return NUMBER

    action_space = observation_space

    def reset(self, seed=None, options=None):
        number, self.agents = self.logging.reset(options=options)[0], self.logging.acting()
        return dict.fromkeys(self.agents, number), {}

    def step(self, actions):
        (number, reward, *_), self.agents = self.logging.step(actions["stays"]), self.logging.acting()
        gone = {agent: agent not in self.agents for agent in actions}
        return dict.fromkeys([*actions, *self.agents], number), dict.fromkeys(actions, reward), gone, {}, {}


def entries(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
