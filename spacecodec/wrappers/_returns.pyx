"""The sums of each environment's rewards: plain for `RecordEpisodeStatistics`, discounted for `NormalizeReward`.

Both follow Gymnasium, which counts no row that comes after an episode's end without a reset between.
"""

cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint8_t

from spacecodec._wire.arrays cimport cast, new_array
from spacecodec.wrappers._moments cimport add_rows, doubles
from spacecodec.wrappers._results cimport (
    AFTER_END, ENDED, FIRST, RESET, RESTARTED, TERMINATED, Results, id_at, mark_at,
)

from time import perf_counter

import numpy as np

from spacecodec._wire.tensors import to_numpy

cnp.import_array()

cdef cnp.dtype FLOAT64 = np.dtype(np.float64)


def count_steps(wrapper, Results results not None):
    """Update the wrapper's returns, lengths and start times. Returns any episodes that ended, and their mask."""
    cdef cnp.ndarray rewards = rewards_of(results), returns = wrapper.episode_returns
    if rewards is not None and rewards.ndim > 1 and returns.ndim == 1 and not returns.any():
        wrapper.episode_returns = np.zeros((results.num_envs, *np.shape(rewards)[1:]))  # the first vectors
        returns = wrapper.episode_returns
    cdef cnp.ndarray lengths = wrapper.episode_lengths, starts = wrapper.episode_start_times
    cdef Py_ssize_t row, env_id, i, width = cnp.PyArray_MultiplyList(returns.shape + 1, returns.ndim - 1)
    if rewards is not None and cnp.PyArray_SIZE(rewards) != results.count * width:
        raise ValueError(f"rewards of shape {np.shape(rewards)} do not fit returns of shape {np.shape(returns)}")
    cdef double* total = <double*>numbers_in(returns, cnp.NPY_FLOAT64, results.num_envs * width)
    cdef int64_t* length = <int64_t*>numbers_in(lengths, cnp.NPY_INT64, results.num_envs)
    cdef double* start = <double*>numbers_in(starts, cnp.NPY_FLOAT64, results.num_envs)
    cdef double now = perf_counter() if results.all_marks & (RESET | AFTER_END | ENDED) else 0
    for row in range(results.count):
        env_id = id_at(results, row)
        if mark_at(results, row) & (RESET | AFTER_END):
            begin(total + env_id * width, width, length + env_id, start + env_id, now)
        elif rewards is not None:
            length[env_id] += 1
            for i in range(width):
                total[env_id * width + i] += (<double*>rewards.data)[row * width + i]
    if not results.all_marks & ENDED:
        return None

    cdef cnp.ndarray mask = np.zeros(results.count, bool)
    cdef cnp.ndarray final_returns = np.zeros((results.count, *(<object>returns).shape[1:]), FLOAT64)
    cdef cnp.ndarray final_lengths = np.zeros(results.count, np.int64), seconds = np.zeros(results.count, FLOAT64)
    for row in range(results.count):
        env_id, mark = id_at(results, row), mark_at(results, row)
        if mark & ENDED and not (mark & RESTARTED and mark & AFTER_END):  # that restart struck between two episodes
            mask.data[row], (<int64_t*>final_lengths.data)[row] = True, length[env_id]
            (<double*>seconds.data)[row] = round(now - start[env_id], 6)
            for i in range(width):
                (<double*>final_returns.data)[row * width + i] = total[env_id * width + i]
            if starts_over(mark):
                begin(total + env_id * width, width, length + env_id, start + env_id, now)
    return {"r": final_returns, "l": final_lengths, "t": seconds}, mask


cdef inline void begin(double* total, Py_ssize_t width, int64_t* length, double* start, double now) noexcept:
    for i in range(width):
        total[i] = 0
    length[0], start[0] = 0, now


def scale_rewards(wrapper, Results results not None):
    """Update the wrapper's discounted returns and their statistic, and divide the rewards by its deviation."""
    cdef cnp.ndarray rewards = rewards_of(results), returns = wrapper.accumulated_reward
    if rewards is not None and rewards.ndim > 1:
        raise ValueError(
            f"{type(wrapper).__name__} needs one number for each reward, got rewards of shape {np.shape(rewards)}. "
            "Make numbers of them first, with TransformReward."
        )
    cdef double* total = <double*>numbers_in(returns, cnp.NPY_FLOAT64, results.num_envs)
    cdef cnp.ndarray counted = new_array(FLOAT64, 1, results.env_ids.shape)
    cdef double gamma = wrapper.gamma, reward
    cdef Py_ssize_t row, env_id, count = 0
    cdef uint8_t mark
    for row in range(results.count):
        env_id, mark = id_at(results, row), mark_at(results, row)
        if rewards is not None and not mark & (RESET | AFTER_END):
            reward = (<double*>rewards.data)[row]
            total[env_id] = reward if mark & TERMINATED else total[env_id] * gamma + reward
            (<double*>counted.data)[count], count = total[env_id], count + 1
        if mark & RESET or starts_over(mark):
            total[env_id] = 0
    if rewards is not None:
        if wrapper.update_running_mean:
            add_rows(wrapper.return_rms, counted if count == results.count else counted[:count])
        results.rewards = divided(rewards, doubles(wrapper.return_rms, "var", 1), wrapper.epsilon)


cdef cnp.ndarray divided(cnp.ndarray rewards, cnp.ndarray variance, double epsilon):
    cdef cnp.ndarray scaled = new_array(FLOAT64, 1, rewards.shape)
    cdef double deviation = sqrt((<double*>variance.data)[0] + epsilon)
    cdef Py_ssize_t row
    for row in range(rewards.shape[0]):
        (<double*>scaled.data)[row] = (<double*>rewards.data)[row] / deviation
    return scaled


cdef inline bint starts_over(uint8_t mark) noexcept:
    """Whether a row ends one episode and begins the next, as under same-step autoreset."""
    return mark & (ENDED | FIRST) == ENDED | FIRST


cdef cnp.ndarray rewards_of(Results results):
    """The rewards as contiguous float64, or None for a reset."""
    if results.rewards is None:
        return None
    cdef cnp.ndarray rewards = cast(
        results.rewards if cnp.PyArray_Check(results.rewards) else to_numpy(results.rewards), FLOAT64)
    if rewards.ndim == 0 or rewards.shape[0] != results.count:
        raise ValueError(f"expected a reward for each of {results.count} environments, got shape {np.shape(rewards)}")
    return rewards


cdef char* numbers_in(cnp.ndarray array, int typenum, Py_ssize_t size) except NULL:
    """The memory of an array that the user can reach, and so replace."""
    cdef bint is_usable = cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), typenum) and cnp.PyArray_ISCARRAY(array)
    if not is_usable or cnp.PyArray_SIZE(array) != size:
        raise ValueError(f"a wrapper's state must be writable, with a row for each environment; got {np.shape(array)}")
    return array.data
