"""The wrappers' arithmetic: running means and variances, sums of rewards, and clipping.

The statistics are kept in Gymnasium's `RunningMeanStd`. Users assign, share and pickle those objects, so their
attributes are read at every step. All sums are in float64.
"""

cimport cython
cimport numpy as cnp
from cython cimport floating
from libc.math cimport INFINITY, fabs, isfinite, sqrt
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._engine cimport AFTER_END, ENDS_EPISODE, IS_TRANSITION, RESTARTED, STARTS_EPISODE, STEPPED
from spacecodec._wire.arrays cimport cast, new_array, new_scalar
from spacecodec.wrappers._relay cimport Results, as_array_batch, id_at, kind_at
from spacecodec.wrappers._tracker cimport mask_for

import math
import warnings
from time import perf_counter

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import misfit, show_path
from spacecodec._wire.tensors import to_numpy

cnp.import_array()

ctypedef fused number:
    float
    double
    uint8_t

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef object RUNNING_MEAN_STD = RunningMeanStd
cdef double LARGEST = 1e150  # the squares of larger values overflow


@cython.final
@cython.auto_pickle(True)
cdef class Normalizer:
    """Normalises the leaves at `paths`. Their statistics nest as the space does."""

    cdef Tree tree
    cdef list chosen
    cdef set warned  # the paths of the leaves that have had a value which is not finite

    def __init__(self, space, paths):
        cdef LeafNode leaf
        self.tree, self.warned = compile_space(space), set()
        self.chosen = [leaf.index for leaf in self.tree.leaves if leaf.path in paths]

    def __call__(self, batch, statistics, double epsilon, clip, skipped, env_ids):
        """The rows first enter the statistics, but for those that are `skipped`, as a relay's `old_rows` has it."""
        cdef list parts = self.tree.split(batch)
        cdef ArrayLeaf leaf
        for index in self.chosen:
            leaf = self.tree.leaves[index]
            rows, statistic = in_loop_dtype(as_array_batch(leaf, parts[index])), at(leaf.path, statistics)
            if skipped is not True:
                self.count(leaf, statistic, rows, mask_for(skipped, leaf.path[0] if leaf.path else None), env_ids)
            parts[index] = normalized(rows, statistic, epsilon, INFINITY if clip is None else clip)
        return self.tree.root.join(parts)

    cdef int count(self, ArrayLeaf leaf, statistic, cnp.ndarray rows, skipped, env_ids) except -1:
        if add_rows(statistic, rows if skipped is None else rows[~skipped]):
            return 0
        is_new = np.ones(len(rows), bool) if skipped is None else ~skipped
        is_sound = sound_rows(rows)
        add_rows(statistic, rows[is_new & is_sound])
        culprits = np.flatnonzero(is_new & ~is_sound)
        if len(culprits) and leaf.path not in self.warned:
            self.warned.add(leaf.path)
            culprits = env_ids[culprits] if len(rows) == len(env_ids) else culprits  # a user's own batch has no ids
            warn_of_infinity(f"observation{show_path(leaf.path)}", culprits)
        return 0

    def normalize(self, batch, statistics, double epsilon, clip):
        """With any leading axes, and no change to the statistics."""
        cdef list parts = self.tree.split(batch)
        cdef ArrayLeaf leaf
        for index in self.chosen:
            leaf = self.tree.leaves[index]
            given = <object>leaf.numbers_of(parts[index])
            if given.shape[max(given.ndim - leaf.ndim, 0):] != leaf.shape:
                advice = "Give observations of the vector environment beneath the wrapper"
                raise misfit(leaf.path, f"a shape that ends in {leaf.shape}", f"shape {given.shape}", advice)
            rows = in_loop_dtype(given.reshape(math.prod(given.shape[:given.ndim - leaf.ndim]), *leaf.shape))
            limit = INFINITY if clip is None else clip
            parts[index] = normalized(rows, at(leaf.path, statistics), epsilon, limit).reshape(given.shape)
        return self.tree.root.join(parts)


cdef inline object at(tuple path, object nested):
    for key in path:
        nested = nested[key]
    return nested


cdef object sound_rows(cnp.ndarray rows):
    """A mask of those that may enter the statistics."""
    return (np.abs(rows, dtype=np.float64) < LARGEST).all(tuple(range(1, rows.ndim)))


cdef int warn_of_infinity(str what, object env_ids) except -1:
    message = (
        f"The {what} of environments {np.asarray(env_ids).tolist()} has a NaN, an infinity or a number too large to "
        "square. Such rows are left out of the running statistics, and this is said only once."
    )
    warnings.warn(message, RuntimeWarning)
    return 0


cdef cnp.ndarray in_loop_dtype(cnp.ndarray rows):
    """`rows` as a contiguous array of one of the dtypes that there are loops for."""
    if cnp.PyArray_TYPE(rows) in (cnp.NPY_FLOAT32, cnp.NPY_UINT8) and cnp.PyArray_ISCARRAY_RO(rows):
        return rows
    return cast(rows, FLOAT64)


cdef cnp.ndarray doubles(object statistic, str name, Py_ssize_t size):
    cdef cnp.ndarray array
    value = getattr(statistic, name)
    if isinstance(value, float):  # NumPy is slow to make an array of one
        array = new_array(FLOAT64, 0, NULL)
        (<double*>array.data)[0] = value
    else:
        array = cast(value, FLOAT64)
    if cnp.PyArray_SIZE(array) != size:
        raise ValueError(f"the running `{name}` has the shape {np.shape(array)}, but the values have {size} numbers")
    return array


cdef bint add_rows(object statistic, cnp.ndarray rows) except -1:
    """`statistic.update(rows)`. As that does, it binds new arrays and leaves the old ones as they were.

    If a row would make it NaN or infinite, it returns False and changes nothing.
    """
    if rows.shape[0] == 0:
        return True
    if type(statistic) is not RUNNING_MEAN_STD:
        if is_sound := sound_rows(rows).all():
            statistic.update(rows)
        return is_sound
    rows = in_loop_dtype(rows)
    cdef Py_ssize_t i, width = cnp.PyArray_SIZE(rows) // rows.shape[0]
    cdef cnp.ndarray old_means = doubles(statistic, "mean", width), old_variances = doubles(statistic, "var", width)
    cdef cnp.ndarray means = new_array(FLOAT64, rows.ndim - 1, rows.shape + 1)
    cdef cnp.ndarray variances = new_array(FLOAT64, rows.ndim - 1, rows.shape + 1)
    cdef double* mean = <double*>means.data
    cdef double* variance = <double*>variances.data
    cdef double old_count = statistic.count, total = old_count + rows.shape[0], shift
    cdef double old_share = old_count / total, new_share = rows.shape[0] / total
    if cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT32:
        find_moments(<float*>rows.data, rows.shape[0], width, mean, variance)
    elif cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT64:
        find_moments(<double*>rows.data, rows.shape[0], width, mean, variance)
    else:
        find_moments(<uint8_t*>rows.data, rows.shape[0], width, mean, variance)
    for i in range(width):
        if not (fabs(mean[i]) < LARGEST and isfinite(variance[i])):
            return False
        shift = mean[i] - (<double*>old_means.data)[i]
        mean[i] = (<double*>old_means.data)[i] + shift * new_share
        variance[i] = (variance[i] + shift * shift * old_share) * new_share
        variance[i] += (<double*>old_variances.data)[i] * old_share
    statistic.mean, statistic.var, statistic.count = unboxed(means), unboxed(variances), total
    return True


cdef inline object unboxed(cnp.ndarray array):
    return array if array.ndim else new_scalar(array.data, FLOAT64, NULL)


cdef void find_moments(number* rows, Py_ssize_t count, Py_ssize_t width, double* mean, double* variance) noexcept:
    """Two passes, since the mean of the squares less the square of the mean loses the variance of large values."""
    cdef Py_ssize_t row, i
    cdef double deviation
    for i in range(width):
        mean[i] = variance[i] = 0
    for row in range(count):
        for i in range(width):
            mean[i] += rows[row * width + i]
    for i in range(width):
        mean[i] /= count
    for row in range(count):
        for i in range(width):
            deviation = rows[row * width + i] - mean[i]
            variance[i] += deviation * deviation
    for i in range(width):
        variance[i] /= count


cdef cnp.ndarray normalized(cnp.ndarray rows, object statistic, double epsilon, double limit):
    cdef cnp.ndarray out = new_array(FLOAT32, rows.ndim, rows.shape)
    cdef cnp.ndarray scales = new_array(FLOAT64, rows.ndim - 1, rows.shape + 1)
    cdef Py_ssize_t i, width = cnp.PyArray_SIZE(scales)
    cdef cnp.ndarray means = doubles(statistic, "mean", width), variances = doubles(statistic, "var", width)
    for i in range(width):
        (<double*>scales.data)[i] = 1 / sqrt((<double*>variances.data)[i] + epsilon)
    if cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT32:
        scale_rows(<float*>rows.data, out, means, scales, limit)
    elif cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT64:
        scale_rows(<double*>rows.data, out, means, scales, limit)
    else:
        scale_rows(<uint8_t*>rows.data, out, means, scales, limit)
    return out


cdef void scale_rows(number* rows, cnp.ndarray out, cnp.ndarray means, cnp.ndarray scales, double limit) noexcept:
    cdef Py_ssize_t row, i, width = cnp.PyArray_SIZE(scales)
    cdef double* mean = <double*>means.data
    cdef double* scale = <double*>scales.data
    cdef float* target = <float*>out.data
    cdef double value
    for row in range(out.shape[0]):
        for i in range(width):
            value = (rows[row * width + i] - mean[i]) * scale[i]
            target[row * width + i] = <float>(-limit if value < -limit else limit if value > limit else value)


cdef inline object own(object state, object agent):
    return state[agent] if type(state) is dict else state


def count_steps(wrapper, Results results not None, agent=None):
    """Update the wrapper's returns, lengths and start times. Returns any episodes that ended, and their mask.

    Like `scale_rewards` it follows Gymnasium, which counts no row that comes after an end without a reset between.
    It records neither an episode that a restart cut short, nor one in which the row's agent never acted.
    """
    cdef cnp.ndarray rewards = rewards_of(results), returns = own(wrapper.episode_returns, agent)
    if rewards is not None and rewards.ndim > 1 and returns.ndim == 1 and not returns.any():
        wrapper.episode_returns = np.zeros((results.num_envs, *np.shape(rewards)[1:]))  # the first vectors
        returns = own(wrapper.episode_returns, agent)
    cdef cnp.ndarray lengths = own(wrapper.episode_lengths, agent), starts = own(wrapper.episode_start_times, agent)
    cdef cnp.ndarray dones = own(wrapper.prev_dones, agent)
    cdef uint8_t kind
    cdef Py_ssize_t row, env_id, i, width = cnp.PyArray_MultiplyList(returns.shape + 1, returns.ndim - 1)
    if rewards is not None and cnp.PyArray_SIZE(rewards) != results.count * width:
        raise ValueError(f"rewards of shape {np.shape(rewards)} do not fit returns of shape {np.shape(returns)}")
    cdef double* total = <double*>numbers_in(returns, cnp.NPY_FLOAT64, results.num_envs * width)
    cdef int64_t* length = <int64_t*>numbers_in(lengths, cnp.NPY_INT64, results.num_envs)
    cdef double* start = <double*>numbers_in(starts, cnp.NPY_FLOAT64, results.num_envs)
    cdef char* has_ended = numbers_in(dones, cnp.NPY_BOOL, results.num_envs)
    cdef double now = perf_counter() if results.all_kinds & ~(IS_TRANSITION | STEPPED) else 0
    cdef cnp.ndarray mask = None, final_returns = None, final_lengths = None, seconds = None
    if results.all_kinds & ENDS_EPISODE:  # even with none to record, as scripts read them at any set flag
        mask, final_lengths = np.zeros(results.count, bool), np.zeros(results.count, np.int64)
        final_returns = np.zeros((results.count, *(<object>returns).shape[1:]), FLOAT64)
        seconds = np.zeros(results.count, FLOAT64)
    for row in range(results.count):
        env_id, kind = id_at(results, row), kind_at(results, row)
        has_ended[env_id] = kind & ENDS_EPISODE != 0 if kind else has_ended[env_id]
        if is_asked_reset(kind) or kind & AFTER_END:
            begin(total + env_id * width, width, length + env_id, start + env_id, now)
        elif rewards is not None:
            length[env_id] += kind & IS_TRANSITION != 0
            for i in range(width):
                total[env_id * width + i] += (<double*>rewards.data)[row * width + i]
        if kind & (ENDS_EPISODE | STEPPED | RESTARTED) == ENDS_EPISODE | STEPPED and (
            length[env_id] or kind & IS_TRANSITION
        ):
            mask.data[row], (<int64_t*>final_lengths.data)[row] = True, length[env_id]
            (<double*>seconds.data)[row] = round(now - start[env_id], 6)
            memcpy(<double*>final_returns.data + row * width, total + env_id * width, width * sizeof(double))
        if starts_over(kind) or kind & RESTARTED:
            begin(total + env_id * width, width, length + env_id, start + env_id, now)
    return None if mask is None else ({"r": final_returns, "l": final_lengths, "t": seconds}, mask)


cdef inline void begin(double* total, Py_ssize_t width, int64_t* length, double* start, double now) noexcept:
    memset(total, 0, width * sizeof(double))
    length[0], start[0] = 0, now


def scale_rewards(wrapper, Results results not None, agent=None):
    """Update the wrapper's discounted returns and their statistic. Returns the rewards, divided by its deviation."""
    cdef cnp.ndarray rewards = rewards_of(results), returns = own(wrapper.accumulated_reward, agent)
    if rewards is not None and rewards.ndim > 1:
        raise ValueError(
            f"{type(wrapper).__name__} needs one number for each reward, got rewards of shape {np.shape(rewards)}. "
            "Make numbers of them first, with TransformReward."
        )
    cdef double* total = <double*>numbers_in(returns, cnp.NPY_FLOAT64, results.num_envs)
    cdef cnp.ndarray counted = new_array(FLOAT64, 1, results.env_ids.shape)
    cdef double gamma = wrapper.gamma, reward
    cdef Py_ssize_t row, env_id, count = 0
    cdef uint8_t kind
    cdef bint is_counted
    cdef list culprits = None
    for row in range(results.count):
        env_id, kind = id_at(results, row), kind_at(results, row)
        is_counted = rewards is not None and kind & (IS_TRANSITION | AFTER_END) == IS_TRANSITION
        if is_counted and not fabs((<double*>rewards.data)[row]) < LARGEST:
            is_counted, culprits = False, [*(culprits or ()), env_id]
        if is_counted:
            reward = (<double*>rewards.data)[row]
            total[env_id] = reward if results.terminated.data[row] else total[env_id] * gamma + reward
            (<double*>counted.data)[count], count = total[env_id], count + 1
        if is_asked_reset(kind) or starts_over(kind) or kind & ENDS_EPISODE and not (is_counted or kind & AFTER_END):
            total[env_id] = 0
    if rewards is None:
        return None
    statistic = own(wrapper.return_rms, agent)
    if wrapper.update_running_mean:
        add_rows(statistic, counted if count == results.count else counted[:count])
    if culprits and not wrapper._has_warned:
        wrapper._has_warned = True
        warn_of_infinity("reward", culprits)
    return divided(rewards, doubles(statistic, "var", 1), wrapper.epsilon)


cdef cnp.ndarray divided(cnp.ndarray rewards, cnp.ndarray variance, double epsilon):
    cdef cnp.ndarray scaled = new_array(FLOAT64, 1, rewards.shape)
    cdef double deviation = sqrt((<double*>variance.data)[0] + epsilon)
    cdef Py_ssize_t row
    for row in range(rewards.shape[0]):
        (<double*>scaled.data)[row] = (<double*>rewards.data)[row] / deviation
    return scaled


cdef inline bint starts_over(uint8_t kind) noexcept:
    """Whether a row ends one episode and begins the next, as under same-step autoreset."""
    return kind & ENDS_EPISODE and kind & STARTS_EPISODE


cdef inline bint is_asked_reset(uint8_t kind) noexcept:
    """Whether a row is of a reset that the caller asked for, and not of an autoreset."""
    return kind & (STARTS_EPISODE | STEPPED | AFTER_END) == STARTS_EPISODE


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


@cython.final
@cython.auto_pickle(True)
cdef class Clip:
    """`np.clip` of a batch, without its overhead. The bounds have the shape of a row, or are one number each."""

    cdef cnp.ndarray low
    cdef cnp.ndarray high

    def __init__(self, low, high):
        low, high = np.broadcast_arrays(low, high)
        self.low, self.high = [np.array(bound.reshape(()) if bound.size == 1 else bound) for bound in (low, high)]

    def __call__(self, cnp.ndarray rows not None):
        cdef cnp.ndarray low = self.low, high = self.high, clipped
        if low.ndim and (<object>rows).shape[1:] != (<object>low).shape:
            raise ValueError(f"bounds of shape {(<object>low).shape} cannot clip values of shape {np.shape(rows)[1:]}")
        if not (is_single_or_double(rows) and is_single_or_double(low) and is_single_or_double(high)):
            return np.clip(rows, low, high)
        cdef bint is_single = cnp.PyArray_TYPE(rows) == cnp.PyArray_TYPE(low) == cnp.NPY_FLOAT32
        cdef cnp.dtype dtype = FLOAT32 if is_single else FLOAT64
        rows, low, high = cast(rows, dtype), cast(low, dtype), cast(high, dtype)
        clipped = new_array(dtype, rows.ndim, rows.shape)
        if is_single:
            clip_rows(<float*>clipped.data, rows, low, high)
        else:
            clip_rows(<double*>clipped.data, rows, low, high)
        return clipped


cdef inline bint is_single_or_double(cnp.ndarray array) noexcept:
    return cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)


cdef void clip_rows(floating* out, cnp.ndarray rows, cnp.ndarray low, cnp.ndarray high) noexcept:
    cdef Py_ssize_t i, column = 0, width = cnp.PyArray_SIZE(low)
    cdef floating value, least, most
    for i in range(cnp.PyArray_SIZE(rows)):
        value, least, most = (<floating*>rows.data)[i], (<floating*>low.data)[column], (<floating*>high.data)[column]
        out[i] = least if value < least else most if value > most else value  # NaN stays NaN
        column = column + 1 if column + 1 < width else 0


@cython.final
@cython.auto_pickle(True)
cdef class BoxActions:
    """Applies each of `functions` to the batch of the leaf at its path, and leaves the others as they are.

    A result has its space's dtype, or with `keeps_dtype` that of the floats which came.
    """

    cdef Tree tree
    cdef list functions
    cdef bint keeps_dtype

    def __init__(self, space, functions, bint keeps_dtype):
        self.tree, self.keeps_dtype = compile_space(space), keeps_dtype
        self.functions = [functions.get((<LeafNode>leaf).path) for leaf in self.tree.leaves]

    def __call__(self, actions):
        cdef list parts = self.tree.split(actions)
        cdef ArrayLeaf leaf
        cdef Py_ssize_t i
        for i in range(len(parts)):
            if self.functions[i] is not None:
                leaf = self.tree.leaves[i]
                rows = as_array_batch(leaf, parts[i])
                keeps_dtype = self.keeps_dtype and cnp.PyArray_ISFLOAT(rows) and cnp.PyArray_Check(parts[i])
                result = self.functions[i](rows)
                parts[i] = cast(result, rows.descr) if keeps_dtype else leaf.convert(result)
        return self.tree.root.join(parts)
