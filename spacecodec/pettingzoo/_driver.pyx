"""What a reset and a step mean for a PettingZoo environment. This runs in the workers."""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from spacecodec._codec.ragged cimport writable_blank
from spacecodec._engine cimport Driver
from spacecodec.pettingzoo._layout cimport ACTED, ACTING, FLAG_ROWS, LAST_FLAGS, OBSERVED, ROSTER_ROWS, SHOWN_FLAGS

from collections.abc import Mapping

import numpy as np
from gymnasium import Space
from gymnasium.error import ResetNeeded
from pettingzoo import AECEnv

from spacecodec._codec.compile import check_size, map_leaves
from spacecodec._codec.messages import misfit, show
from spacecodec.errors import EncodeError
from spacecodec.pettingzoo import _layout
from spacecodec.vector.base.calls import layers_of
from spacecodec.vector.base.driver import as_flag, as_reward
from spacecodec.vector.base.env_checks import check_is_env
from spacecodec.vector.base.spaces import Description

cnp.import_array()


cdef class ParallelDriver(Driver):
    cdef dict positions  # of the agents, in the order that the parent has
    cdef Py_ssize_t count
    cdef frozenset own_keys
    cdef dict blanks
    cdef list acting
    cdef object last_seed
    cdef bint is_callable
    cdef bint knows_agents  # not before a reset, nor after an error in a result, of which we know only a part

    # The arrays that are written, as _layout.pxd has them, and their rows.
    cdef cnp.ndarray roster, rewards, flags
    cdef char* is_present
    cdef char* is_acting
    cdef char* last_flags

    def __init__(self, env):
        check_env(env)
        self.env = env

    def describe(self, bint is_env_zero):
        env, agents = self.env, list(self.env.possible_agents)
        spaces = _layout.by_agent(agents, env.observation_space), _layout.by_agent(agents, env.action_space)
        metadata = dict(getattr(env, "metadata", {})) if is_env_zero else {}
        state_space = getattr(env, "state_space", None) if is_env_zero else None
        state_space = state_space if isinstance(state_space, Space) else None
        for space in (*spaces, state_space):
            check_size(space)
        return Description(*spaces, metadata, getattr(env, "render_mode", None), state_space)

    def configure(self):
        agents, self.own_keys = self.setup.driver_options
        self.positions, self.count = {agent: i for i, agent in enumerate(agents)}, len(agents)
        self.roster, self.flags = [np.zeros((rows, self.count), bool) for rows in (ROSTER_ROWS, FLAG_ROWS)]
        self.rewards = np.zeros(self.count, np.float64)
        self.is_present, self.is_acting = self.roster.data, self.roster.data + self.count
        self.last_flags = self.roster.data + LAST_FLAGS * self.count

    cpdef tuple reset(self, dict keywords):
        """The outcome stays as it is, since under same-step autoreset it is the last step's."""
        returned = self.env.reset(**keywords)
        self.last_seed = self.last_seed if keywords.get("seed") is None else keywords["seed"]
        self.knows_agents = False
        observations, infos = dicts_of(returned, "reset", 2)
        memset(self.last_flags, False, 2 * self.count)
        first = self.observe(observations, list(self.env.agents), True), self.checked(infos)
        self.knows_agents = True
        return first

    cpdef step(self, action):
        self.begin_step()
        returned = self.env.step({agent: action[agent] for agent in self.acting})
        self.knows_agents = False
        observations, rewards, terminations, truncations, infos = dicts_of(returned, "step", 5)
        cdef char* has_acted = <char*>memcpy(self.flags.data + ACTED * self.count, self.is_acting, self.count)
        observation = self.observe(observations, list(self.env.agents), True)
        for i in range(self.count):
            self.is_present[i] |= has_acted[i]
        for agent, reward in rewards.items():
            self.note_reward(agent, reward)
        self.note_flags(terminations, 0, "terminations")
        self.note_flags(truncations, self.count, "truncations")
        self.end_step(observation, self.checked(infos))

    cpdef bint step_after_end(self) except -1:
        """No agent is left to act."""
        self.begin_step()
        self.end_step(self.observe({}, [], not self.is_replacement), {})
        return True

    cpdef write_restart(self, observation):
        """The agents that were to act are truncated, with their last observations."""
        cdef Py_ssize_t i
        self.blank_outcome()
        self.roster[:] = observation["present"]
        for agent, i in self.positions.items():
            self.is_present[i] = self.flags.data[self.count + i] = self.is_acting[i]
            observation[agent] = observation[agent] if self.is_acting[i] else self.blank(agent)
        if not self.roster[ACTING].any():  # between two episodes, where each row of AgentsAsEnvs must show the restart
            self.roster[LAST_FLAGS], self.roster[LAST_FLAGS + 1] = False, True
        self.roster[OBSERVED] = self.roster[ACTING]
        memset(self.is_acting, False, self.count)
        self.acting, observation["present"] = [], self.roster
        self.end_step(observation, {"restarted": True})

    cpdef blank_outcome(self):
        memset(self.rewards.data, 0, self.count * sizeof(double))
        memset(self.flags.data, False, FLAG_ROWS * self.count)
        return self.rewards, self.flags, False

    def call(self, function, arguments):
        """Unlike Gymnasium's, these environments have no error of their own for a call that comes before a reset."""
        if self.is_replacement and not self.is_callable:
            self.env.reset(seed=self.seed)
            self.is_callable, self.last_seed = True, self.seed
        return function(self.env, *([self.last_seed] if function is seed_of else arguments))

    cdef int begin_step(self) except -1:
        if not self.knows_agents or self.has_unwritten_reset:
            raise ResetNeeded("Call `reset` before `step`, and again after a result that was an error.")
        self.blank_outcome()
        return 0

    cdef end_step(self, dict observation, dict infos):
        cdef Py_ssize_t i, count = self.count
        for i in range(count):
            if self.is_acting[i] or self.flags.data[i] or self.flags.data[count + i]:
                self.last_flags[i], self.last_flags[count + i] = self.flags.data[i], self.flags.data[count + i]
        observation["done"] = has_ended = not self.acting
        if has_ended:
            memcpy(self.flags.data + SHOWN_FLAGS * count, self.last_flags, 2 * count)
            for i in range(count):  # one that never came, or left with no flag, is terminated
                self.flags.data[SHOWN_FLAGS * count + i] |= not self.last_flags[count + i]
        self.write_step(observation, (self.rewards, self.flags, has_ended), infos, has_ended)
        self.knows_agents = True

    cdef dict observe(self, dict observations, list acting, bint has_state):
        """Note who is present and who is acting, and return the engine's observation."""
        memset(self.roster.data, False, 2 * self.count)
        self.acting = acting
        for agent in observations:
            self.is_present[self.position(agent)] = True
        memcpy(self.roster.data + OBSERVED * self.count, self.is_present, self.count)
        for agent in acting:
            self.is_acting[self.position(agent)] = True
        cdef dict observation = {
            agent: observations[agent] if agent in observations else self.blank(agent) for agent in self.positions
        }
        observation["present"], observation["done"] = self.roster, False
        if "state" in self.own_keys:
            observation["state"] = self.env.state() if has_state else self.blank("state")
        return observation

    cdef int note_reward(self, object agent, object reward) except -1:
        cdef Py_ssize_t i = self.position(agent)
        try:
            number = as_reward(reward)
        except EncodeError:
            number = None
        if not isinstance(number, float):
            raise misfit(("rewards", agent), "one number", show(reward), "Give each agent one reward")
        (<double*>self.rewards.data)[i] = number
        self.is_present[i] |= number != 0  # so that one which has left does not lose it
        return 0

    cdef int note_flags(self, dict flags, Py_ssize_t offset, str name) except -1:
        cdef Py_ssize_t i
        for agent, flag in flags.items():
            i = self.position(agent)
            try:
                self.flags.data[offset + i] = as_flag(flag, name, self.writer.env_id) and self.is_present[i]
            except EncodeError:
                raise misfit((name, agent), "one boolean", show(flag), "Give each agent one flag") from None
        return 0

    cdef Py_ssize_t position(self, object agent) except -1:
        position = self.positions.get(agent)
        if position is None:
            raise ValueError(
                f"The environment has results for the agent {show(agent)}, which is not in its `possible_agents`, "
                f"{show(list(self.positions))}. Every agent needs a place in the batch from the start."
            )
        return position

    cdef dict checked(self, dict infos):
        if not self.own_keys.isdisjoint(infos):
            keys = sorted(self.own_keys.intersection(infos))
            raise ValueError(f"The environment's infos have {keys}, which ParallelVectorEnv uses itself. Rename that.")
        return infos

    cdef object blank(self, object agent):
        if self.blanks is None:
            self.blanks = writable_blank(self.setup.observations)
            for each in self.positions:
                self.blanks[each] = map_leaves(_layout.as_member, self.env.observation_space(each), self.blanks[each])
        return self.blanks[agent]


cdef list dicts_of(object returned, str method, Py_ssize_t count):
    is_whole = isinstance(returned, (tuple, list)) and len(returned) == count
    if not is_whole or not all([isinstance(part, dict) or isinstance(part, Mapping) for part in returned]):
        raise ValueError(f"the environment's `{method}` must return {count} dicts by agent, got {show(returned)}")
    return [part if type(part) is dict else dict(part) for part in returned]


def generator_of(env):
    """PettingZoo does not require one, so it may be None."""
    try:
        return layers_of(env).get_wrapper_attr("np_random")
    except AttributeError:
        return None


def seed_of(env, last_seed):
    """That of its latest seeded reset, or else the one that its generator was made with, or -1 as in Gymnasium."""
    sequence = getattr(getattr(generator_of(env), "bit_generator", None), "seed_seq", None)
    return getattr(sequence, "entropy", -1) if last_seed is None else last_seed


def check_env(env):
    """Refuse what is taken for a parallel environment by mistake, and say what to do instead."""
    name = type(env).__name__
    check_is_env(env)
    if isinstance(env, AECEnv):
        raise TypeError(
            f"{name} is an AEC environment, whose agents take turns. Make it with `parallel_env()` in place of "
            "`env()`, or convert it with `pettingzoo.utils.conversions.aec_to_parallel`."
        )
    if not callable(getattr(env, "observation_space", None)):
        raise TypeError(f"{name} is no PettingZoo ParallelEnv. For Gymnasium's, use spacecodec.vector.AsyncVectorEnv.")
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or len(set(agents)) < len(agents):
        raise ValueError(f"{name} must list every agent once in `possible_agents`, but has {show(agents)}.")
    if taken := [agent for agent in agents if agent in _layout.INFO_KEYS]:
        keys = list(_layout.INFO_KEYS)
        raise ValueError(f"An agent cannot be named {taken[0]!r}: the infos have {keys} beside the agents.")
