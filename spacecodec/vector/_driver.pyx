"""What a reset and a step mean for a Gymnasium environment, in the workers, and their results, in the parent."""

cimport cython

from spacecodec._engine.parent.rows cimport Rows
from spacecodec._engine.worker.server cimport Driver, ResultWriter

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._codec.exact import exact_array
from spacecodec._codec.messages import misfit, show
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector import _kinds, _rewards
from spacecodec.vector._spaces import Description

# The reward, and whether the episode has terminated or was truncated.
OUTCOME_SPACE = spaces.Tuple([spaces.Box(-np.inf, np.inf, (), np.float64), *[spaces.Box(0, 1, (), np.bool_)] * 2])

cdef tuple REAL_SCALARS = (int, np.floating, np.integer, np.bool_)
cdef object NUMPY_BOOL = np.bool_
cdef tuple NO_OUTCOME = (0.0, False, False)
cdef str REWARD_KEY = _rewards.KEY


cdef class GymnasiumDriver(Driver):
    def __init__(self, env):
        _kinds.check_env(env)
        self.env = env

    def describe(self, bint is_first):
        _kinds.check_space(self.env.observation_space, "observation_space")
        _kinds.check_space(self.env.action_space, "action_space")
        metadata = dict(self.env.metadata) if is_first else {}
        try:
            return Description(self.env.observation_space, self.env.action_space, metadata, self.env.render_mode)
        except AttributeError as error:
            _kinds.explain(error, self.env)
            raise

    def configure(self, dict options):
        self.resets_next_step = options["autoreset_mode"] is AutoresetMode.NEXT_STEP
        self.resets_same_step = options["autoreset_mode"] is AutoresetMode.SAME_STEP

    def take_over(self, seed):
        self.is_fresh, self.seed = True, seed

    cpdef reset(self, dict keywords, ResultWriter result):
        observation, info = self.start_episode(keywords)
        result.write(observation, NO_OUTCOME, as_dict(info))

    cpdef reset_as_step(self, dict keywords, ResultWriter result):
        observation, info = self.start_episode(keywords)
        self.conclude(observation, self.no_reward, False, False, as_dict(info), result)

    cpdef step(self, action, ResultWriter result):
        if self.needs_reset:
            return self.reset_as_step({}, result)
        if self.is_fresh:  # with autoreset disabled, a truncated environment may be stepped again
            self.start_episode({})
        try:
            returned = self.env.step(action)
        except Exception as error:
            _kinds.explain(error, self.env)
            raise
        if isinstance(returned, (tuple, list)) and len(returned) != 5:
            raise _kinds.wrong_result("step", returned)
        observation, reward, terminated, truncated, info = returned
        reward = reward if isinstance(reward, float) else as_reward(reward)
        self.no_reward = 0.0 if isinstance(reward, float) else np.zeros(reward.shape)
        terminated, truncated = as_flag(terminated, "terminated", result), as_flag(truncated, "truncated", result)
        self.conclude(observation, reward, terminated, truncated, as_dict(info), result)

    cpdef revive(self, observation, ResultWriter result):
        self.conclude(observation, self.no_reward, False, True, {"restarted": True}, result)

    cpdef tuple start_episode(self, dict keywords):
        """The observation and the info of a reset."""
        if self.seed is not None and keywords.get("seed") is None:
            keywords["seed"] = self.seed
        try:
            returned = self.env.reset(**keywords)
        except Exception as error:
            _kinds.explain(error, self.env)
            raise
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise _kinds.wrong_result("reset", returned)
        self.needs_reset, self.is_fresh, self.seed = False, False, None
        return tuple(returned)

    cpdef conclude(self, observation, reward, bint terminated, bint truncated, info, ResultWriter result):
        """Apply the autoreset mode to the outcome of a step, and write the result.

        `reward` is a float, or else what goes under the key for vectors.
        """
        if terminated or truncated:
            self.needs_reset = self.resets_next_step
            if self.resets_same_step:
                result.write_final(observation, {"final_info": info, "final_obs": None})  # the collector fills it in
                observation, info = self.start_episode({})
                info = as_dict(info)
        if not isinstance(reward, float):
            reward, info = 0.0, {**info, REWARD_KEY: reward}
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


cdef object as_reward(object reward):
    """A float, or a new float64 array of several numbers."""
    if isinstance(reward, REAL_SCALARS):
        return float(reward)
    if isinstance(reward, Mapping):
        raise misfit(("reward",), "a number or a vector", show(reward), _kinds.AGENTS_ADVICE)
    array = to_numpy(reward)
    if array.size == 0:
        raise misfit(("reward",), "a number or a vector", f"shape {array.shape}", "Return a reward")
    if array.dtype.kind not in "biuf":
        array = exact_array(array, np.dtype(float), ("reward",))
    return float(array.item()) if array.size == 1 else array.astype(np.float64)


cdef bint as_flag(object flag, str name, ResultWriter result) except -1:
    if flag is False or flag is True or type(flag) is NUMPY_BOOL or isinstance(flag, int):
        return bool(flag)
    try:
        value = to_numpy(flag).item()
    except ValueError:  # there are several
        value = ()
    if hasattr(value, "__len__"):  # its truth would say only that it is not empty
        got = f"{show(flag)} from environment {result.env_id}"
        advice = f"Return one flag for the whole environment, as `all(flags)` is. {_kinds.AGENTS_ADVICE}"
        raise misfit((name,), "one boolean", got, advice)
    return bool(value)


cdef tuple UNBATCHED = ("final_obs",)


@cython.final
cdef class GymnasiumCollector:
    cdef readonly object rewards
    cdef bint are_numbers  # the first reward was one

    def __init__(self):
        self.rewards = _rewards.RewardShape()

    def steps(self, Rows rows not None):
        rewards, terminations, truncations = rows.outcomes()
        infos = rows.infos(UNBATCHED)
        if not self.are_numbers or REWARD_KEY in infos:
            rewards = self.shape_rewards(rows, rewards, infos.pop(REWARD_KEY, None), infos.pop(f"_{REWARD_KEY}", ()))
        for row, observation in rows.final_observations():
            if infos["final_obs"][row] is None:  # else the info of the reset has that key too, and wins
                infos["final_obs"][row] = observation
        return rows.observations(), rewards, terminations, truncations, infos

    def resets(self, Rows rows not None):
        infos = rows.infos(UNBATCHED)
        return rows.observations(), infos

    cdef object shape_rewards(self, Rows rows, object numbers, object vectors, object mask):
        if vectors is not None and vectors.ndim > 1 and vectors.shape[1:] == self.rewards.shape and mask.all():
            return vectors
        batch = self.rewards.batch(rows, numbers, {row: vectors[row] for row, has in enumerate(mask) if has})
        self.are_numbers = self.rewards.shape == ()
        return batch


@cython.final
cdef class ListingCollector:
    """Leaves the infos in a list, each as Gymnasium's worker would send it."""

    cdef readonly object rewards

    def __init__(self, rewards):
        self.rewards = rewards

    def steps(self, Rows rows not None):
        numbers, terminations, truncations = rows.outcomes()
        finals, pairs = dict(rows.final_observations()), rows.info_list()
        infos = [{**end, "final_obs": finals[row], **own} if end else own for row, (own, end) in enumerate(pairs)]
        vectors = {row: info.pop(REWARD_KEY) for row, info in enumerate(infos) if REWARD_KEY in info}
        return rows.observations(), self.rewards.batch(rows, numbers, vectors), terminations, truncations, infos

    def resets(self, Rows rows not None):
        infos = {env_id: own for env_id, (own, _) in zip(rows.fresh, rows.info_list())}
        return rows.observations(), [infos.get(env_id, {}) for env_id in rows.ids]
