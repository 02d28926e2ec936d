"""What a reset and a step mean for a Gymnasium environment, in the workers, and their results, in the parent."""

cimport numpy as cnp
from libc.string cimport memcpy

from spacecodec._engine cimport STEPPED, Driver, Rows

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from spacecodec._codec.exact import exact_array
from spacecodec._codec.messages import misfit, show
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base import env_checks
from spacecodec.vector.base.spaces import Description

cnp.import_array()

# The reward, and whether the episode has terminated or was truncated. A reward that is a vector is the step's extra.
OUTCOME_SPACE = spaces.Tuple([spaces.Box(-np.inf, np.inf, (), np.float64), *[spaces.Box(0, 1, (), np.bool_)] * 2])

cdef tuple REAL_SCALARS = (int, np.floating, np.integer, np.bool_)
cdef object NUMPY_BOOL = np.bool_
cdef tuple UNBATCHED = ("final_obs",)


cdef class GymnasiumDriver(Driver):
    def __init__(self, env):
        env_checks.check_env(env)
        self.env = env

    def describe(self, bint is_env_zero):
        env_checks.check_space(self.env.observation_space, "observation_space")
        env_checks.check_space(self.env.action_space, "action_space")
        metadata = dict(self.env.metadata) if is_env_zero else {}
        try:
            return Description(self.env.observation_space, self.env.action_space, metadata, self.env.render_mode)
        except AttributeError as error:
            env_checks.explain(error, self.env)
            raise

    cpdef tuple reset(self, dict keywords):
        try:
            returned = self.env.reset(**keywords)
        except Exception as error:
            env_checks.explain(error, self.env)
            raise
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise env_checks.wrong_result("reset", returned)
        return returned[0], as_dict(returned[1]) if self.writer.batch_infos else returned[1]

    cpdef step(self, action):
        try:
            returned = self.env.step(action)
        except Exception as error:
            env_checks.explain(error, self.env)
            raise
        if isinstance(returned, (tuple, list)) and len(returned) != 5:
            raise env_checks.wrong_result("step", returned)
        observation, reward, terminated, truncated, info = returned
        vector = None
        if not isinstance(reward, float) and not isinstance(reward := as_reward(reward), float):
            reward, vector = 0.0, reward
        cdef bint is_terminal = terminated is not False and as_flag(terminated, "terminated", self.writer.env_id)
        cdef bint is_cut_short = truncated is not False and as_flag(truncated, "truncated", self.writer.env_id)
        outcome = reward, is_terminal, is_cut_short
        self.write_step(observation, outcome, as_dict(info), is_terminal or is_cut_short, vector)

    cpdef write_restart(self, observation):
        self.write_step(observation, (0.0, False, True), {"restarted": True}, True)

    cpdef blank_outcome(self):
        return 0.0, False, False


cdef class GymnasiumCollector:
    """With `lists_infos`, the infos are left in a list, each as Gymnasium's worker would send it."""

    cdef public bint lists_infos
    cdef cnp.ndarray first_reward  # which fixes the shape of them all

    def steps(self, Rows rows not None):
        rewards, terminations, truncations = rows.outcomes()
        rewards = self.rewards(rows, rewards)
        if self.lists_infos:
            finals, pairs = dict(rows.final_observations()), rows.info_list()
            infos = [{**end, "final_obs": finals[row], **own} if end else own for row, (own, end) in enumerate(pairs)]
        else:
            infos = rows.infos(UNBATCHED)
            for row, observation in rows.final_observations():
                if infos["final_obs"][row] is None:  # else the info of the reset has that key too, and wins
                    infos["final_obs"][row] = observation
        return rows.observations(), rewards, terminations, truncations, infos

    def resets(self, Rows rows not None):
        if self.lists_infos:
            fresh = {env_id: own for env_id, (own, _) in zip(rows.fresh, rows.info_list())}
            infos = [fresh.get(env_id, {}) for env_id in rows.ids]
        else:
            infos = rows.infos(UNBATCHED)
        return rows.observations(), infos

    cpdef rewards(self, Rows rows, numbers):
        """`numbers`, or the batch of vectors if that is what rewards are. A row that is no step has zeros."""
        if not rows.has_extras() and self.first_reward is not None and self.first_reward.ndim == 0:
            return numbers
        cdef dict vectors = rows.extras()
        cdef cnp.ndarray batch, reward
        cdef Py_ssize_t row
        cdef list stepped = [row for row, kind in enumerate(rows.kinds()) if kind & STEPPED], misfits = []
        if stepped and self.first_reward is None:
            self.first_reward = np.asarray(vectors.get(stepped[0], 0.0))
        batch = np.zeros((len(numbers), *np.shape(self.first_reward)))
        for row in stepped:
            reward = vectors[row] if row in vectors else np.array(numbers[row])
            if cnp.PyArray_SAMESHAPE(reward, self.first_reward):
                memcpy(batch.data + row * batch.strides[0], reward.data, cnp.PyArray_NBYTES(reward))
            else:
                misfits.append(row)
        if misfits:
            expected = f"shape {np.shape(self.first_reward)}, as the first had"
            got = f"shape {np.shape(vectors.get(misfits[0]))} from environment {rows.env_ids()[misfits[0]]}"
            rows.reject(misfits, misfit(("reward",), expected, got, "Give all rewards one shape"))
        return batch


cpdef object as_dict(object info):
    if isinstance(info, dict):
        return info
    if isinstance(info, Mapping):
        return dict(info)
    raise TypeError(f"an info must be a dict, but the environment returned {show(info)}")


cpdef object as_reward(object reward):
    """A float, or a new float64 array of several numbers."""
    if isinstance(reward, REAL_SCALARS):
        return float(reward)
    if isinstance(reward, Mapping):
        raise misfit(("reward",), "a number or a vector", show(reward), env_checks.AGENTS_ADVICE)
    array = to_numpy(reward)
    if array.size == 0:
        raise misfit(("reward",), "a number or a vector", f"shape {array.shape}", "Return a reward")
    if array.dtype.kind not in "biuf":
        array = exact_array(array, np.dtype(float), ("reward",))
    return float(array.item()) if array.size == 1 else array.astype(np.float64)


cpdef bint as_flag(object flag, str name, Py_ssize_t env_id) except -1:
    if flag is False or flag is True or type(flag) is NUMPY_BOOL or isinstance(flag, int):
        return bool(flag)
    try:
        value = to_numpy(flag).item()
    except ValueError:  # there are several
        value = ()
    if hasattr(value, "__len__"):  # its truth would say only that it is not empty
        got = f"{show(flag)} from environment {env_id}"
        advice = f"Return one flag for the whole environment, as `all(flags)` is. {env_checks.AGENTS_ADVICE}"
        raise misfit((name,), "one boolean", got, advice)
    return bool(value)
