"""What each row that reaches a wrapper is, and whether the wrapper has missed any."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint8_t

from spacecodec._engine cimport AFTER_END, ENDS_EPISODE, IS_FIRST, IS_TRANSITION, RESTARTED, STARTS_EPISODE, STEPPED
from spacecodec._wire.arrays cimport cast
from spacecodec.vector.base.stepping cimport kinds_of

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base.front_end import CommonMethods
from spacecodec.vector.base.layer import is_from_a_library, layers, obstacle

cnp.import_array()

cdef cnp.dtype BOOL = np.dtype(np.bool_)
cdef uint8_t RESET = IS_FIRST | STARTS_EPISODE, STEP = IS_TRANSITION | STEPPED
cdef uint8_t EPISODE_BITS = STEPPED | ENDS_EPISODE | AFTER_END
cdef tuple REFUSALS = (AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError)


@cython.final
@cython.auto_pickle(True)
cdef class RowTracker:
    """A wrapper has missed a row if an environment has made more than it had when the wrapper last saw one.

    So it does not matter where the row was lost: in the engine, in another wrapper, or in a call that went round.
    """

    def __init__(self, wrapper):
        self.resets_unseen = not is_from_a_library(type(wrapper).reset)
        self.connect(wrapper)

    cdef int connect(self, object wrapper) except -1:
        """Share the kinds of the rows from beneath, unless something on the way may have changed those rows."""
        self.env, self.inferred, self.seen, mode = wrapper.env, None, None, wrapper.autoreset_mode
        num_envs = self.env.num_envs
        ours = [each for each in layers(self.env) if isinstance(each, CommonMethods) and each.num_envs == num_envs]
        if ours:
            self.source, self.source_kinds, self.counts = ours[0], ours[0]._row_kinds, ours[0]._row_counts
        else:
            self.source, self.source_kinds, self.counts = None, None, np.zeros(num_envs, np.uint32)
        if self.source is not self.env or self.source.autoreset_mode is not mode or self.source._changes_steps():
            self.inferred = InferredKinds(num_envs, mode, self.source_kinds)
        self.kinds = self.source_kinds if self.inferred is None else self.inferred.row_kinds
        self.size = num_envs // len(self.counts)
        self.by_agent = getattr(self.env.unwrapped, "_kinds_by_agent", None) if ours else None
        wrapper._row_kinds, wrapper._row_counts = self.kinds, self.counts
        return 0

    cdef int reconnect_if_stale(self, object wrapper) except -1:
        """It, or one beneath it, may have been given another `env` since the last call."""
        if wrapper.env is not self.env or self.source is not None and self.source._row_kinds is not self.source_kinds:
            self.connect(wrapper)
        return 0

    cdef int begin(self) except -1:
        """What came before the wrapper's first call is not its concern."""
        if self.seen is None:
            self.seen = self.counts.copy()
        return 0

    cdef int note_arrival(self, object wrapper, cnp.ndarray env_ids) except -1:
        cdef int64_t env_id
        self.reconnect_if_stale(wrapper)
        for env_id in (<int64_t*>env_ids.data)[:env_ids.shape[0] if self.source is None else 0]:
            if 0 <= env_id < self.counts.shape[0]:
                (<uint32_t*>self.counts.data)[env_id] += 1
        return 0

    cdef int note_seen(self, cnp.ndarray env_ids) except -1:
        self.begin()
        cdef uint32_t* seen = <uint32_t*>self.seen.data
        cdef int64_t env_id
        for env_id in (<int64_t*>env_ids.data)[:env_ids.shape[0]]:
            env_id = env_id if self.size == 1 else env_id // self.size
            if 0 <= env_id < self.seen.shape[0]:
                seen[env_id] = (<uint32_t*>self.counts.data)[env_id]
        return 0

    def watch(self, method, argument):
        try:
            return method(argument)
        except BaseException as error:
            self.note_failure(error, slice(None))
            raise

    cdef int note_failure(self, object error, object rows) except -1:
        """Another library does not say how far a call got, so each of its environments may have made a row."""
        if self.source is None and not isinstance(error, REFUSALS):
            self.counts[rows] += 1
        return 0

    cdef list behind(self, cnp.ndarray env_ids):
        """Those of `env_ids` whose last row the wrapper has not seen, or None."""
        self.begin()
        cdef const uint32_t* seen = <uint32_t*>self.seen.data
        cdef list found = None
        cdef int64_t env_id, own
        for env_id in (<int64_t*>env_ids.data)[:env_ids.shape[0]]:
            own = env_id if self.size == 1 else env_id // self.size
            if 0 <= own < self.seen.shape[0] and seen[own] != (<uint32_t*>self.counts.data)[own]:
                found = found or []
                found.append(env_id)
        return found

    cdef int catch_up(self, object wrapper, object actions, cnp.ndarray env_ids) except -1:
        """Before a step, receive the rows that it would drop. If any is gone, raise ResetNeeded."""
        if self.behind(env_ids) is None:
            return 0
        self.reconnect_if_stale(wrapper)
        missed, reason = set(self.behind(env_ids) or ()), obstacle(wrapper, "recv")
        if reason is None:
            wrapper._check_step(actions, env_ids)  # one that is refused must leave those rows where they are
        name, pending = type(wrapper).__name__, missed.intersection(getattr(wrapper.unwrapped, "pending_ids", ()))
        if missed - pending and not self.resets_unseen:
            raise ResetNeeded(
                f"Reset environments {sorted(missed - pending)}: {name} has missed a result of theirs, "
                "in a call that failed or that went round it."
            )
        if pending and reason is not None:
            raise ResetNeeded(f"Call `reset()`: {name} has not seen the results of the step that failed. {reason}")
        if pending:
            wrapper.recv(env_ids=sorted(pending))
        return 0

    cdef object rows_where(self, cnp.ndarray env_ids, uint8_t bit, bint is_set):
        """A mask of the rows whose kind has the `bit` so, or None if there is none.

        Where results are by agent it is a dict with each agent's mask, and under None the environments' own.
        """
        rows = mask_where(self.kinds, 1, 0, env_ids, bit, is_set)
        if self.by_agent is None:
            return rows
        agents, kinds = self.by_agent
        masks = {agent: mask_where(kinds, len(agents), i, env_ids, bit, is_set) for i, agent in enumerate(agents)}
        return {**masks, None: rows} if any([mask is not None for mask in masks.values()]) else rows


cdef cnp.ndarray mask_where(
    bytearray kinds, Py_ssize_t width, Py_ssize_t column, cnp.ndarray env_ids, uint8_t bit, bint is_set
):
    cdef cnp.ndarray mask = None
    cdef Py_ssize_t row, at
    for row in range(env_ids.shape[0]):
        at = (<int64_t*>env_ids.data)[row] * width + column
        if 0 <= at < len(kinds) and ((<char*>kinds)[at] & bit != 0) == is_set:
            mask = cnp.PyArray_ZEROS(1, env_ids.shape, cnp.NPY_BOOL, False) if mask is None else mask
            mask.data[row] = True
    return mask


@cython.final
@cython.auto_pickle(True)
cdef class InferredKinds:
    """Supplies the kinds of rows from their flags and the mode, where no worker's can be taken as they are.

    That is over another library's vector environment or wrapper, and over a user's `step`, as those may return other
    rows than they got. `beneath` has the kinds of the rows that they got, with what flags cannot show, or is None.
    """

    def __init__(self, Py_ssize_t num_envs, mode, bytearray beneath):
        self.row_kinds, self.beneath = bytearray(beneath or num_envs), beneath
        self.is_next_step, self.is_same_step = mode is AutoresetMode.NEXT_STEP, mode is AutoresetMode.SAME_STEP

    cdef int note_resets(self, object rows) except -1:
        below = as_array(self.beneath or self.row_kinds)[rows]
        is_right = self.beneath is not None and below & (EPISODE_BITS | STARTS_EPISODE) == STARTS_EPISODE
        as_array(self.row_kinds)[rows] = np.where(is_right, below, RESET)
        return 0

    cdef int note_steps(self, cnp.ndarray env_ids, terminations, truncations, bint may_have_resets) except -1:
        cdef cnp.ndarray last = kinds_of(self.row_kinds, env_ids), terminated, truncated
        cdef cnp.ndarray beneath = kinds_of(self.beneath or bytearray(len(self.row_kinds)), env_ids)
        cdef Py_ssize_t row, count = env_ids.shape[0]
        cdef uint8_t kind, below
        if isinstance(terminations, dict):  # by agent, which says nothing of episodes
            as_array(self.row_kinds)[env_ids] = beneath
            return 0
        terminated, truncated = all_of(terminations, count), all_of(truncations, count)
        for row in range(count):
            kind, below = STEP, beneath.data[row]
            is_reset_below = below & (EPISODE_BITS | STARTS_EPISODE) == STARTS_EPISODE
            if last.data[row] & (ENDS_EPISODE | STARTS_EPISODE) == ENDS_EPISODE:
                kind = AFTER_END | (RESET if self.is_next_step else STEP)
            if terminated.data[row] or truncated.data[row]:
                kind |= ENDS_EPISODE | (RESET if self.is_same_step or is_reset_below else 0)
            if below & RESTARTED or is_reset_below and may_have_resets or not (below ^ kind) & EPISODE_BITS:
                kind = below
            self.row_kinds[(<int64_t*>env_ids.data)[row]] = kind
        return 0


cdef cnp.ndarray all_of(object given, Py_ssize_t count):
    """One flag for each row, where an environment may have several, as for a team of agents."""
    cdef cnp.ndarray array = given if cnp.PyArray_Check(given) else to_numpy(given)
    return flags(array if array.ndim < 2 else array.reshape(count, -1).all(1), count)


cdef inline object as_array(bytearray row_kinds):
    return np.frombuffer(row_kinds, np.uint8)


cdef cnp.ndarray flags(object given, Py_ssize_t count):
    if isinstance(given, dict):
        raise TypeError("this wrapper takes flags by agent only through wrappers of ours that leave `step` as it is")
    cdef cnp.ndarray array = cast(given if cnp.PyArray_Check(given) else to_numpy(given), BOOL)
    if array.ndim != 1 or array.shape[0] != count:
        raise ValueError(f"expected one flag for each of {count} environments, got shape {(<object>array).shape}")
    return array
