"""The transitions of all environments in the order of their arrival, each linked to its neighbours in the episode.

A transition has a *position* in the ring, where its actions, extras and rewards lie too. Its two observations have
*slots* in a pool, and it shares each with a neighbour. The oldest transition of all is always the oldest of its
episode, so the slot of its first observation is free as soon as it goes.

All that can fail comes before the first link is changed, and from there on no Python code runs.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint32_t

from spacecodec._codec.leaves cimport ArrayLeaf, fit_rows, is_clean_batch
from spacecodec._codec.selection cimport Shape, one_axis, shapes_agree
from spacecodec._codec.table cimport Columns, Table
from spacecodec._engine cimport EnvIds
from spacecodec.replay._priorities cimport set_leaf, sum_all

import threading
import time
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from spacecodec._codec.messages import show, with_advice, within
from spacecodec._engine import check_ids
from spacecodec.errors import EncodeError

cnp.import_array()

LINK = np.dtype([
    ("observation", "u4"), ("next_observation", "u4"), ("previous", "i4"), ("following", "i4"),
    ("terminations", "?"), ("truncations", "?"),
])
EDGES = NONE, LOST
MAX_PRIORITY = 1e290  # so that no sum overflows

cdef ArrayLeaf FLAG = ArrayLeaf((), "?", False), NUMBER = ArrayLeaf((), "f8", False), ID = ArrayLeaf((), "i8", False)
cdef dict NO_EXTRAS = {}


@cython.final
cdef class Ring:
    """`choices` has the actions and the extras. `added` counts all transitions so far, and so gives each its id."""

    def __init__(self, Table observations, Table choices, Py_ssize_t capacity, Py_ssize_t num_envs, bits):
        self.observations, self.choices, self.capacity, self.num_envs = observations, choices, capacity, num_envs
        self.links, self.bits = choices.storage.empty(capacity, LINK), bits
        self.cursors, self.everyone = np.empty((num_envs, sizeof(Cursor)), np.uint8), np.arange(num_envs, dtype="i8")
        self.free = np.empty(2 * capacity + num_envs, np.uint32)  # no more slots are ever in use at once
        self.scratch, lock = np.empty(2 * num_envs, "i8"), threading.RLock()
        self.slots, self.others = <int64_t*>self.scratch.data, <int64_t*>self.scratch.data + num_envs
        self.acquire, self.release = lock.acquire, lock.release
        self.extras, self.rewards = list(choices.space["extras"]), self.new_rewards(())
        self.restore(0, 0, 0, None, 1)

    cdef int enter(self) except -1:
        """Take the lock. The caller must `release` it."""
        if self.is_wanted:  # or a thread that draws without a pause would have it again before the other has woken
            time.sleep(1e-4)
        if not self.acquire(False):
            try:
                self.is_wanted = True
                self.acquire()
            finally:
                self.is_wanted = False
        if self.is_busy:
            self.release()
            raise RuntimeError("This thread is saving or loading the buffer. In a signal's handler, only set a flag.")
        return 0

    def alone(self, function, *arguments):
        """Call `function` while nothing else can use the ring, not even a signal's handler."""
        self.enter()
        try:
            self.is_busy = True
            return function(self, *arguments)
        finally:
            self.is_busy = False
            self.release()

    def new_rewards(self, tuple shape):
        table = Table({"rewards": spaces.Box(-np.inf, np.inf, shape, np.float64)}, self.capacity, self.choices.storage)
        table.grow(1)
        return table

    def new_sums(self):
        sums = self.choices.storage.empty(2 * self.capacity, np.float64)
        sums.fill(0)
        return sums

    def restore(self, Py_ssize_t count, int64_t added, Py_ssize_t slots, sums, double highest):
        """Take the links before the position of `added`, and the first `slots`, as all that there is."""
        self.count, self.added, self.head, self.fresh, self.freed = count, added, added % self.capacity, slots, 0
        self.sums, self.highest = sums, highest
        if sums is not None:
            sum_all(<double*>self.sums.data, self.capacity)
        for env_id in range(self.num_envs):
            cursor_of(self, env_id)[0] = Cursor(NONE, 0, NONE, True)

    def start(self, observations, env_ids, bint only_if_new=False):
        """With `only_if_new`, a running episode goes on if it stands at that very observation."""
        cdef cnp.ndarray ids = ids_of(self, env_ids)
        cdef Columns batch = self.observations.stage((observations,), ids.shape[0])
        self.enter()
        try:
            self.reserve(ids.shape[0])
            for row in range(ids.shape[0]):
                env_id = (<int64_t*>ids.data)[row]
                cursor = cursor_of(self, env_id)
                if only_if_new and not cursor.has_ended and self.observations.holds(cursor.observation, batch, row):
                    self.slots[row] = NONE
                else:
                    self.slots[row] = self.open(env_id, NONE, 0)
            self.observations.write(batch, self.slots, ids.shape[0])
        finally:
            self.release()

    def add(self, actions, rewards, led_to, tuple flags, env_ids, extras):
        cdef cnp.ndarray ids = ids_of(self, env_ids)
        cdef Py_ssize_t row, env_id, count = ids.shape[0]
        cdef Columns choices = self.choices.stage((actions, self.checked(extras)), count), gains
        cdef Columns batch = self.observations.stage((led_to,), count)
        cdef cnp.ndarray terminated = as_flags("terminations", flags[0], count)
        cdef cnp.ndarray truncated = as_flags("truncations", flags[1], count)
        self.enter()
        try:
            gains = self.stage_rewards(rewards, count)
            self.reserve(count)
            for env_id in (<int64_t*>ids.data)[:count]:
                if cursor_of(self, env_id).has_ended or cursor_of(self, env_id).writer:
                    raise ValueError(
                        f"Environment {env_id} has no episode to add to. Give `start` its first observation: at the "
                        "outset, after each termination or truncation, after `load`, and to take over from a wrapper."
                    )
            for row in range(count):
                env_id = (<int64_t*>ids.data)[row]
                self.others[row] = self.head
                self.slots[row] = self.append(env_id)
                self.end(env_id, terminated.data[row], truncated.data[row])
            self.observations.write(batch, self.slots, count)
            self.choices.write(choices, self.others, count)
            self.rewards.write(gains, self.others, count)
        finally:
            self.release()

    cdef object checked(self, extras):
        if extras is None and not self.extras:
            return NO_EXTRAS
        if not isinstance(extras, Mapping) or set(extras) != set(self.extras):
            raise ValueError(f"The buffer needs the extras {self.extras} with each step, and got {show(extras)}.")
        return extras

    cdef Columns stage_rewards(self, rewards, Py_ssize_t count):
        """The first transition decides whether they are vectors, which a column of numbers is not."""
        if self.count == 0:
            shape = numbers_of("rewards", NUMBER, rewards).shape
            shape = shape[1:] if count != 1 or shape[:1] == (1,) else shape
            shape = () if np.prod(shape) == 1 else shape
            self.rewards = self.rewards if shape == self.rewards.space["rewards"].shape else self.new_rewards(shape)
        return self.rewards.stage((rewards,), count)

    cdef int reserve(self, Py_ssize_t count) except -1:
        """Make sure of `count` free slots."""
        while self.observations.size < self.fresh + count - self.freed:  # a signal's handler may add meanwhile
            self.observations.grow(self.fresh + count - self.freed)
        return 0

    cdef int64_t open(self, Py_ssize_t env_id, int32_t previous, int64_t writer) except -1:
        """Cut the environment's episode off, if it is running, and open another. Returns the slot to fill."""
        cdef Cursor* cursor = cursor_of(self, env_id)
        self.end(env_id, False, True)
        if cursor.previous >= 0:
            link_at(self, cursor.previous).following = NONE
        elif cursor.observation != NONE:
            free_slot(self, cursor.observation)
        cursor[0] = Cursor(take_slot(self), writer, previous, False)
        return cursor.observation

    cdef int64_t append(self, Py_ssize_t env_id) except -1:
        """Link a transition in at the `head`. Returns the slot for its next observation."""
        cdef Cursor* cursor = cursor_of(self, env_id)
        cdef Link* link = link_at(self, self.head)
        if self.count == self.capacity:
            drop_oldest(self, link)
        link[0] = Link(cursor.observation, take_slot(self), cursor.previous, RUNNING - env_id, False, False)
        if cursor.previous >= 0:
            link_at(self, cursor.previous).following = self.head
        cursor.observation, cursor.previous, cursor.has_ended = link.next_observation, self.head, False
        if self.sums is not None:
            set_leaf(<double*>self.sums.data, self.capacity + self.head, self.highest)
        self.count, self.added = self.count + 1, self.added + 1
        self.head = 0 if self.head + 1 == self.capacity else self.head + 1
        return cursor.observation

    cdef void end(self, Py_ssize_t env_id, bint terminated, bint truncated) noexcept:
        """Give the flags to the last transition of an episode that has not yet ended."""
        cdef Cursor* cursor = cursor_of(self, env_id)
        if (terminated or truncated) and not cursor.has_ended:
            cursor.has_ended = True
            if cursor.previous >= 0:
                link = link_at(self, cursor.previous)
                link.terminated, link.truncated = terminated, truncated

    cdef double* priorities(self) except NULL:
        """The tree of their sums, which is made when it is first needed."""
        cdef Py_ssize_t rank
        if self.sums is None:
            self.sums = self.new_sums()
            for rank in range(self.count):
                (<double*>self.sums.data)[self.capacity + position_of(self, rank)] = self.highest
            sum_all(<double*>self.sums.data, self.capacity)
        return <double*>self.sums.data

    def set_priorities(self, ids, priorities):
        cdef cnp.ndarray listed = ID.convert(numbers_of("ids", ID, ids))
        cdef cnp.ndarray given = NUMBER.convert(numbers_of("priorities", NUMBER, priorities))
        if not shapes_agree(listed.shape, listed.ndim, given.shape, given.ndim):
            raise ValueError(f"Give a priority for each id: their shapes are {np.shape(given)} and {np.shape(listed)}.")
        cdef Py_ssize_t i, rank, count = cnp.PyArray_SIZE(listed)
        cdef double priority, most = MAX_PRIORITY
        self.enter()
        try:
            for i in range(count):
                if not 0 <= (priority := (<double*>given.data)[i]) <= most:
                    raise ValueError(f"A priority must be a number from 0 to {most}, got {priority}.")
                if not NONE <= (<int64_t*>listed.data)[i] < self.added:
                    raise ValueError(f"The buffer has had no transition with the id {np.ravel(listed)[i]}.")
            sums = self.priorities()
            for i in range(count):
                rank, priority = (<int64_t*>listed.data)[i] - (self.added - self.count), (<double*>given.data)[i]
                if 0 <= rank < self.count:
                    set_leaf(sums, self.capacity + position_of(self, rank), priority)
                    self.highest = max(self.highest, priority)
        finally:
            self.release()


cdef inline int drop_oldest(Ring ring, Link* link) except -1:
    free_slot(ring, link.observation)
    if link.following == NONE:
        free_slot(ring, link.next_observation)
    elif link.following >= 0:
        link_at(ring, link.following).previous = LOST
    else:
        cursor_of(ring, RUNNING - link.following).previous = LOST
    ring.count -= 1
    return 0


cdef inline int free_slot(Ring ring, uint32_t slot) except -1:
    (<uint32_t*>ring.free.data)[ring.freed], ring.freed = slot, ring.freed + 1
    return ring.observations.forget(slot) if len(ring.observations.values) else 0


cdef inline uint32_t take_slot(Ring ring) noexcept:
    """One that has been used comes first, so that no more memory is touched than the episodes need."""
    if ring.freed:
        ring.freed -= 1
        return (<uint32_t*>ring.free.data)[ring.freed]
    ring.fresh += 1
    return ring.fresh - 1


cdef cnp.ndarray ids_of(Ring ring, env_ids):
    return ring.everyone if env_ids is None else (<EnvIds>check_ids(env_ids, ring.num_envs)).to_array()


cdef object numbers_of(str name, ArrayLeaf leaf, given):
    try:
        return leaf.numbers_of(given)
    except EncodeError as error:
        raise within((name,), with_advice(error, "Give an array of numbers"))


cdef cnp.ndarray as_flags(str name, flags, Py_ssize_t count):
    cdef Shape shape
    if is_clean_batch(FLAG, flags, one_axis(&shape, count)):
        return flags
    try:
        return fit_rows(FLAG, flags, &shape)
    except EncodeError as error:
        raise within((name,), with_advice(error, "Give a boolean for each environment"))
