"""What a reset and a step mean for a Gymnasium environment, in each autoreset mode. This runs in the workers."""

from spacecodec._engine.worker.driver cimport Driver, ResultWriter

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._codec.exact import exact_array
from spacecodec._codec.messages import misfit, show
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector._spaces import Description

# The reward, and whether the episode has terminated or was truncated.
OUTCOME_SPACE = spaces.Tuple([spaces.Box(-np.inf, np.inf, (), np.float64), *[spaces.Box(0, 1, (), np.bool_)] * 2])

cdef tuple REAL_SCALARS = (int, np.floating, np.integer, np.bool_)
cdef tuple NO_OUTCOME = (0.0, False, False)


cdef class GymnasiumDriver(Driver):
    def describe(self, bint is_first):
        metadata = dict(self.env.metadata) if is_first else {}
        return Description(self.env.observation_space, self.env.action_space, metadata, self.env.render_mode)

    def configure(self, dict options):
        self.resets_next_step = options["autoreset_mode"] is AutoresetMode.NEXT_STEP
        self.resets_same_step = options["autoreset_mode"] is AutoresetMode.SAME_STEP

    def take_over(self, seed):
        self.is_fresh, self.seed = True, seed

    cpdef reset(self, dict keywords, ResultWriter result):
        observation, info = self.start_episode(keywords)
        result.write(observation, NO_OUTCOME, info)

    cpdef step(self, action, ResultWriter result):
        if self.needs_reset:
            return self.reset({}, result)
        if self.is_fresh:  # with autoreset disabled, a truncated environment may be stepped again
            self.start_episode({})
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = reward if isinstance(reward, float) else as_reward(reward)
        self.conclude(observation, reward, terminated, truncated, as_dict(info), result)

    cpdef revive(self, observation, ResultWriter result):
        self.conclude(observation, 0.0, False, True, {"restarted": True}, result)

    cpdef tuple start_episode(self, dict keywords):
        if self.seed is not None and keywords.get("seed") is None:
            keywords["seed"] = self.seed
        observation, info = self.env.reset(**keywords)
        self.needs_reset, self.is_fresh, self.seed = False, False, None
        return observation, as_dict(info)

    cpdef conclude(self, observation, reward, bint terminated, bint truncated, info, ResultWriter result):
        """Apply the autoreset mode to the outcome of a step, and write the result."""
        if terminated or truncated:
            self.needs_reset = self.resets_next_step
            if self.resets_same_step:
                result.write_final(observation, {"final_info": info, "final_obs": None})  # the collector fills it in
                observation, info = self.start_episode({})
        result.write(observation, (reward, terminated, truncated), info)

    def call(self, function, arguments):
        try:
            return function(self.env, *arguments)
        except ResetNeeded:  # as from `render`, where the caller did reset the environment that this one replaces
            if not self.is_fresh:
                raise
            self.env.reset(seed=self.seed)
            return function(self.env, *arguments)


cdef inline object as_dict(object info):
    if isinstance(info, dict):
        return info
    if isinstance(info, Mapping):
        return dict(info)
    raise TypeError(f"an info must be a dict, but the environment returned {show(info)}")


cdef double as_reward(object reward) except? -1:
    if isinstance(reward, REAL_SCALARS):
        return float(reward)
    array = to_numpy(reward)
    if array.size != 1:
        raise misfit(("reward",), "one number", f"shape {array.shape}", "Return a single reward")
    return (array if array.dtype.kind in "biuf" else exact_array(array, np.dtype(float), ("reward",))).item()
