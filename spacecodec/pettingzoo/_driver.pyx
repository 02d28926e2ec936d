"""What a reset and a step mean for a PettingZoo environment, in each autoreset mode. This runs in the workers."""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from spacecodec._codec.ragged cimport writable_blank
from spacecodec._engine.worker.server cimport ResultWriter
from spacecodec.vector._driver cimport GymnasiumDriver, as_flag, as_reward

from collections.abc import Mapping

import numpy as np
from gymnasium import Space
from gymnasium.error import ResetNeeded

from spacecodec._codec.compile import map_leaves
from spacecodec._codec.messages import misfit, show
from spacecodec.errors import EncodeError
from spacecodec.pettingzoo import _layout
from spacecodec.pettingzoo._kinds import check_env
from spacecodec.vector._spaces import Description

cnp.import_array()


cdef class ParallelDriver(GymnasiumDriver):
    cdef dict positions  # of the agents, in the order that the parent has
    cdef Py_ssize_t count
    cdef bint has_state
    cdef frozenset own_keys
    cdef dict blanks
    cdef list acting  # None before the first reset, and after a result that was an error
    cdef bint is_over
    cdef bint is_callable

    # The arrays that are written, as _layout.py has them, and their rows.
    cdef cnp.ndarray roster, rewards, flags
    cdef char* is_present
    cdef char* is_acting
    cdef char* last_flags

    def __init__(self, env):
        check_env(env)
        self.env = env

    def describe(self, bint is_first):
        env, agents = self.env, list(self.env.possible_agents)
        spaces = _layout.by_agent(agents, env.observation_space), _layout.by_agent(agents, env.action_space)
        metadata = dict(getattr(env, "metadata", {})) if is_first else {}
        state_space = getattr(env, "state_space", None) if is_first else None
        common = Description(*spaces, metadata, getattr(env, "render_mode", None))
        return _layout.AgentsDescription(common, state_space if isinstance(state_space, Space) else None)

    def configure(self, dict options):
        GymnasiumDriver.configure(self, options)
        self.positions = {agent: i for i, agent in enumerate(options["agents"])}
        self.count, self.has_state = len(self.positions), options["state"]
        self.own_keys = options["own_keys"]
        self.roster, self.flags = np.zeros((4, self.count), bool), np.zeros((4, self.count), bool)
        self.rewards = np.zeros(self.count, np.float64)
        self.is_present, self.is_acting = self.roster.data, self.roster.data + self.count
        self.last_flags = self.roster.data + 2 * self.count

    cpdef reset(self, dict keywords, ResultWriter result):
        self.clear_outcome()
        self.write_reset(keywords, False, result)

    cpdef reset_as_step(self, dict keywords, ResultWriter result):
        self.reset(keywords, result)

    cpdef step(self, action, ResultWriter result):
        if self.needs_reset:
            return self.reset({}, result)
        if self.acting is None:
            raise ResetNeeded("Call `reset` before `step`, and again after a result that was an error.")
        self.clear_outcome()
        if self.is_over:  # with autoreset disabled; no agent is left to act
            return self.finish(self.observe({}, result), {}, result)
        returned = self.env.step({agent: action[agent] for agent in self.acting})
        try:
            self.write_step(returned, result)
        except BaseException:  # the environment has moved on, and we know only part of how
            self.acting = None
            raise

    cdef int write_step(self, object returned, ResultWriter result) except -1:
        observations, rewards, terminations, truncations, infos = dicts_of(returned, "step", 5)
        acted = self.acting
        observation = self.observe(observations, result)
        for agent in acted:
            self.is_present[self.position(agent)] = True
        for agent, reward in rewards.items():
            self.pay(agent, reward)
        self.raise_flags(terminations, 0, "terminations", result)
        self.raise_flags(truncations, self.count, "truncations", result)
        self.is_over = not self.acting
        return self.finish(observation, self.checked(infos), result)

    cpdef revive(self, observation, ResultWriter result):
        """The agents that were to act are truncated, with their last observations."""
        cdef Py_ssize_t i
        self.clear_outcome()
        self.roster[:] = observation["present"]
        for agent, i in self.positions.items():
            self.is_present[i] = self.flags.data[self.count + i] = self.is_acting[i]
            observation[agent] = observation[agent] if self.is_acting[i] else self.blank(agent, result)
        if not self.roster[1].any():  # between two episodes, where each row of AgentsAsEnvs must show the restart
            self.roster[2], self.roster[3] = False, True
        memset(self.is_acting, False, self.count)
        self.acting, self.is_over, observation["present"] = [], True, self.roster
        self.finish(observation, {"restarted": True}, result)

    def call(self, function, arguments):
        if self.is_fresh and not self.is_callable:  # as for `render`: the caller did reset the one that it replaces
            self.env.reset(seed=self.seed)
            self.is_callable = True
        return function(self.env, *arguments)

    cdef void clear_outcome(self) noexcept:
        memset(self.rewards.data, 0, self.count * sizeof(double))
        memset(self.flags.data, False, 4 * self.count)

    cdef int write_reset(self, dict keywords, bint is_done, ResultWriter result) except -1:
        """The outcome stays as it is, since under same-step autoreset it is the last step's."""
        if self.seed is not None and keywords.get("seed") is None:
            keywords["seed"] = self.seed
        observations, infos = dicts_of(self.env.reset(**keywords), "reset", 2)
        self.needs_reset, self.is_fresh, self.seed, self.is_over = False, False, None, False
        memset(self.last_flags, False, 2 * self.count)
        result.write(self.observe(observations, result), (self.rewards, self.flags, is_done), self.checked(infos))
        return 0

    cdef dict observe(self, dict observations, ResultWriter result):
        """Note who is present and who is acting, and return the engine's observation."""
        memset(self.roster.data, False, 2 * self.count)
        for agent in observations:
            self.is_present[self.position(agent)] = True
        self.acting = [] if self.is_over else list(self.env.agents)
        for agent in self.acting:
            self.is_acting[self.position(agent)] = True
        cdef dict observation = {
            agent: observations[agent] if agent in observations else self.blank(agent, result)
            for agent in self.positions
        }
        observation["present"], observation["done"] = self.roster, False
        if self.has_state:
            observation["state"] = self.blank("state", result) if self.is_fresh else self.env.state()
        return observation

    cdef int pay(self, object agent, object reward) except -1:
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

    cdef int raise_flags(self, dict flags, Py_ssize_t offset, str name, ResultWriter result) except -1:
        cdef Py_ssize_t i
        for agent, flag in flags.items():
            i = self.position(agent)
            try:
                self.flags.data[offset + i] = as_flag(flag, name, result) and self.is_present[i]
            except EncodeError:
                raise misfit((name, agent), "one boolean", show(flag), "Give each agent one flag") from None
        return 0

    cdef int finish(self, dict observation, dict infos, ResultWriter result) except -1:
        """Apply the autoreset mode to the outcome of a step, and write the result."""
        cdef Py_ssize_t i, count = self.count
        for i in range(count):
            if self.is_acting[i] or self.flags.data[i] or self.flags.data[count + i]:
                self.last_flags[i], self.last_flags[count + i] = self.flags.data[i], self.flags.data[count + i]
        if self.is_over:
            memcpy(self.flags.data + 2 * count, self.last_flags, 2 * count)
            for i in range(count):  # one that never came, or left with no flag, is terminated
                self.flags.data[2 * count + i] |= not self.last_flags[count + i]
            self.needs_reset, observation["done"] = self.resets_next_step, True
            if self.resets_same_step:
                result.write_final(observation, {"final_info": infos, "final_obs": None})  # the collector fills it in
                return self.write_reset({}, True, result)
        result.write(observation, (self.rewards, self.flags, self.is_over), infos)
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

    cdef object blank(self, object agent, ResultWriter result):
        if self.blanks is None:
            self.blanks = writable_blank(result.observations.tree)
            for each in self.positions:
                self.blanks[each] = map_leaves(_layout.as_member, self.env.observation_space(each), self.blanks[each])
        return self.blanks[agent]


cdef list dicts_of(object returned, str method, Py_ssize_t count):
    is_whole = isinstance(returned, (tuple, list)) and len(returned) == count
    if not is_whole or not all([isinstance(part, dict) or isinstance(part, Mapping) for part in returned]):
        raise ValueError(f"the environment's `{method}` must return {count} dicts by agent, got {show(returned)}")
    return [part if type(part) is dict else dict(part) for part in returned]
