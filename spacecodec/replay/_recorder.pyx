"""What each kind of row means for the ring."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from spacecodec._codec.node cimport Tree
from spacecodec._codec.table cimport Columns
from spacecodec._codec.take cimport tree_of
from spacecodec._engine cimport AFTER_END, ENDS_EPISODE, IS_FIRST, IS_TRANSITION, STARTS_EPISODE
from spacecodec._wire.values cimport Reader, Writer, get_count, reader
from spacecodec.replay._ring cimport LOST, NONE, Ring, as_flags, cursor_of
from spacecodec.wrappers cimport Results, id_at, kind_at

import itertools

import numpy as np
from gymnasium.error import ResetNeeded

cnp.import_array()

cdef object writers = itertools.count(1)


@cython.final
cdef class Recorder:
    """`own_flags` has, over AgentsAsEnvs, those of each agent that has just left, which its row does not show."""

    cdef Ring ring
    cdef object space, extras
    cdef int64_t writer
    cdef list held  # by environment, the batch that has its action until the row comes; False if that is in doubt
    cdef list rows  # its row in that
    cdef cnp.ndarray own_flags

    def __init__(self, Ring ring, space, own_flags):
        self.ring, self.space, self.writer, self.own_flags = ring, space, next(writers), own_flags
        self.held, self.rows = [None] * ring.num_envs, [0] * ring.num_envs

    def record(self, extras):
        cdef Tree tree = tree_of(self.ring.choices.space["extras"])
        cdef Writer out = Writer()
        tree.pack_batch(self.ring.checked(extras), out)
        cdef Reader packed = reader(out.data, out.size)
        self.extras = tree.unpack_batch(&packed, get_count(&packed))  # a copy, as the caller may go on changing them

    def before_resets(self, env_ids):
        """One that fails gives no row, but may have left the episode."""
        for env_id in env_ids.tolist():
            self.held[env_id] = False

    def before_steps(self, actions, cnp.ndarray env_ids):
        cdef Py_ssize_t row, env_id
        if not env_ids.shape[0]:
            return
        if self.extras is None and self.ring.extras:
            raise ValueError(f"Call `record` before each step, with the buffer's extras: {self.ring.extras}.")
        choices = self.ring.choices.stage((actions, self.extras or {}), env_ids.shape[0], True)
        for row in range(env_ids.shape[0]):
            env_id = (<int64_t*>env_ids.data)[row]
            if not cursor_of(self.ring, env_id).has_ended and cursor_of(self.ring, env_id).writer != self.writer:
                raise ResetNeeded(
                    f"The replay buffer's environment {env_id} is in an episode that `start` or another wrapper has "
                    "opened. Call `reset()` to take it over."
                )
            # After an action that got no row, nobody knows where the environment stands.
            self.held[env_id], self.rows[env_id] = choices if self.held[env_id] is None else False, row
        self.extras = None

    def update(self, Results results not None):
        cdef Ring ring = self.ring
        cdef Py_ssize_t row, env_id, count = results.count, ended = 0
        cdef int64_t slot
        cdef Columns batch = ring.observations.stage((results.observations,), count), finals, rewards
        cdef cnp.ndarray truncated
        rows = [row for row in range(count) if has_final(kind_at(results, row))]
        if rows:
            given = results.final_rows()
            if given is None or not set(rows).issubset(given.tolist()):
                raise ValueError('A step that ends an episode and begins the next must have `infos["final_obs"]`.')
            finals = ring.observations.stage((results.read_finals(self.space, np.array(rows)),), len(rows))
        ring.enter()
        try:
            if results.rewards is not None:
                truncated = as_flags("truncations", results.truncations, count)
                rewards = ring.stage_rewards(results.rewards, count) if results.all_kinds & IS_TRANSITION else None
            ring.reserve(count + len(rows))
            for row in range(count):
                env_id, kind, slot = id_at(results, row), kind_at(results, row), NONE
                if kind & IS_TRANSITION:
                    slot = self.add(env_id, kind, rewards, row)
                if kind & ENDS_EPISODE:
                    ring.end(env_id, results.terminated.data[row], truncated.data[row])
                elif kind & IS_TRANSITION and self.own_flags is not None:
                    ring.end(env_id, self.own_flags.data[2 * env_id], self.own_flags.data[2 * env_id + 1])
                if has_final(kind):
                    ring.others[ended], slot = slot, NONE
                    ended += 1
                if kind & IS_FIRST or kind & STARTS_EPISODE and slot == NONE:
                    slot = ring.open(env_id, NONE, self.writer)
                if kind:
                    self.held[env_id] = None
                ring.slots[row] = slot
            if ended:
                ring.observations.write(finals, ring.others, ended)
            ring.observations.write(batch, ring.slots, count)
        finally:
            ring.release()

    cdef int64_t add(self, Py_ssize_t env_id, uint8_t kind, Columns rewards, Py_ssize_t row) except -2:
        """Returns the slot for what the step led to. If its start or its action went unseen, recording begins here."""
        if kind & (STARTS_EPISODE | AFTER_END) == STARTS_EPISODE | AFTER_END:  # after a reset that gave no row
            return self.ring.open(env_id, NONE, self.writer)
        if cursor_of(self.ring, env_id).writer != self.writer or not self.held[env_id]:
            return self.ring.open(env_id, LOST, self.writer)
        self.ring.choices.write_row(self.held[env_id], self.rows[env_id], self.ring.head)
        self.ring.rewards.write_row(rewards, row, self.ring.head)
        return self.ring.append(env_id)


cdef inline bint has_final(uint8_t kind) noexcept:
    """Whether the row is a transition whose own observation is already the next episode's."""
    return kind & IS_TRANSITION and kind & (ENDS_EPISODE | STARTS_EPISODE | AFTER_END) == ENDS_EPISODE | STARTS_EPISODE
