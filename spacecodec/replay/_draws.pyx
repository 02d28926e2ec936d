"""Minibatches: which transitions are drawn, where their returns stop, and which slots make up their observations."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY, pow
from libc.stdint cimport int64_t

from spacecodec._os.platform cimport prefetch
from spacecodec._wire.arrays cimport new_array
from spacecodec.replay._priorities cimport find_leaves, sum_all, sum_before
from spacecodec.replay._ring cimport LOST, NONE, Link, Ring, id_of, link_at, position_of

import numpy as np

cnp.import_array()

cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void* state
        double (*next_double)(void* state) noexcept nogil

cdef cnp.dtype INT64 = np.dtype(np.int64), FLOAT64 = np.dtype(np.float64), BOOL = np.dtype(np.bool_)


def draw(Ring ring, Py_ssize_t n, Py_ssize_t length, Py_ssize_t n_step, double gamma, Py_ssize_t stack, beta):
    """The fields of a batch. With a `length` they are runs, and NONE is the position of what follows an end."""
    cdef cnp.npy_intp dims[3]
    dims[0], dims[1], dims[2] = 1, n, length or stack
    cdef cnp.ndarray firsts = new_array(INT64, 3 if length else 2, dims)
    dims[0] = 2
    cdef cnp.ndarray slots = new_array(INT64, 3 if length or stack else 2, dims)
    cdef cnp.ndarray ids = like(firsts, INT64), weights = like(firsts, FLOAT64), discounts = like(firsts, FLOAT64)
    cdef cnp.ndarray terminations = like(firsts, BOOL), truncations = like(firsts, BOOL)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids), frames = max(stack, 1)
    cdef int64_t* first = <int64_t*>firsts.data
    cdef int64_t* last = <int64_t*>ids.data  # until those are known
    ring.enter()
    try:
        if ring.count == 0:
            raise ValueError("The replay buffer is empty. Wait until `len(replay)` is above 0.")
        choose(ring, NULL if beta is None else ring.priorities(), frames, last, <double*>weights.data, n)
        weigh(ring, beta, last, <double*>weights.data, n)
        lay_runs(ring, last, first, <double*>weights.data, n, max(length, 1))
        rewards = ring.rewards.join(ring.rewards.read(firsts)[0], firsts, False)["rewards"]
        add_up(ring, first, last, n_step, gamma, <double*>cnp.PyArray_DATA(rewards), <double*>discounts.data, count)
        for i in range(count):
            list_frames(ring, first[i], False, <int64_t*>slots.data + i * frames, frames)
            list_frames(ring, last[i], True, <int64_t*>slots.data + (count + i) * frames, frames)
            terminations.data[i] = last[i] != NONE and link_at(ring, last[i]).terminated
            truncations.data[i] = last[i] != NONE and link_at(ring, last[i]).truncated
            (<double*>discounts.data)[i] *= last[i] != NONE and not terminations.data[i]
            last[i] = NONE if first[i] == NONE else id_of(ring, first[i])
        (before, after), (choices,) = ring.observations.read(slots), ring.choices.read(firsts)
    finally:
        ring.release()
    chosen = ring.choices.join(choices, firsts, False)
    if cnp.PyArray_NDIM(rewards) > discounts.ndim:
        discounts = discounts.reshape(np.shape(discounts) + (1,) * (rewards.ndim - discounts.ndim))
    return (
        ring.observations.join(before, slots, stack)["observations"], chosen["actions"], rewards,
        ring.observations.join(after, slots, stack)["observations"], terminations, truncations, discounts,
        chosen["extras"], weights, ids,
    )


cdef inline cnp.ndarray like(cnp.ndarray positions, cnp.dtype dtype):
    return new_array(dtype, positions.ndim - 1, positions.shape + 1)


cdef int choose(Ring ring, double* sums, Py_ssize_t frames, int64_t* chosen, double* scratch, Py_ssize_t n) except -1:
    """One that lacks frames is drawn again. Where that is most of them, the others get a tree of their own."""
    cdef Py_ssize_t i, misses = 0
    pick(ring, sums, chosen, scratch, n)
    for i in range(n if frames > 1 else 0):
        while not has_frames(ring, chosen[i], frames):
            misses += 1
            if misses == n + 100:
                tree = tree_of_whole(ring, sums, frames)
                sums = <double*>cnp.PyArray_DATA(tree)
            pick(ring, sums, chosen + i, scratch, 1)
    return 0


cdef int pick(Ring ring, const double* sums, int64_t* chosen, double* masses, Py_ssize_t n) except -1:
    """Both ways count from the oldest transition, so that the draws do not depend on the capacity."""
    capsule = ring.bits.capsule
    cdef bitgen_t* bits = <bitgen_t*>PyCapsule_GetPointer(capsule, "BitGenerator")
    if sums == NULL:
        for i in range(n):
            chosen[i] = position_of(ring, <Py_ssize_t>(bits.next_double(bits.state) * ring.count))
        return 0
    if sums[1] == 0:
        raise ValueError("Nothing can be drawn by priority, since every priority is 0. Add a small number to each.")
    cdef double offset = sum_before(sums, ring.capacity + position_of(ring, 0))
    for i in range(n):
        masses[i] = offset + bits.next_double(bits.state) * sums[1]
        masses[i] -= sums[1] * (masses[i] >= sums[1])
    find_leaves(sums, ring.capacity, masses, chosen, n)
    return 0


cdef inline bint has_frames(Ring ring, Py_ssize_t position, Py_ssize_t frames) noexcept:
    while frames > 1 and position >= 0:
        position, frames = link_at(ring, position).previous, frames - 1
    return position != LOST


cdef cnp.ndarray tree_of_whole(Ring ring, const double* sums, Py_ssize_t frames):
    cdef cnp.ndarray tree = np.zeros(2 * ring.capacity)
    cdef Py_ssize_t rank, node
    for rank in range(ring.count):
        node = ring.capacity + position_of(ring, rank)
        if has_frames(ring, node - ring.capacity, frames):
            (<double*>tree.data)[node] = 1 if sums == NULL else sums[node]
    sum_all(<double*>tree.data, ring.capacity)
    if tree[1] == 0:
        raise ValueError(f"No transition{'' if sums == NULL else ' with a priority'} still has its {frames} frames.")
    return tree


cdef int weigh(Ring ring, beta, const int64_t* chosen, double* weights, Py_ssize_t n) except -1:
    cdef double least = INFINITY, exponent = beta or 0
    for i in range(n):
        foresee(ring, chosen[i])
        weights[i] = (<double*>ring.sums.data)[ring.capacity + chosen[i]] if exponent else 1
        least = min(least, weights[i])
    for i in range(n if exponent else 0):
        weights[i] = pow(least / weights[i], exponent)
    return 0


cdef inline void foresee(Ring ring, Py_ssize_t position) noexcept:
    prefetch(link_at(ring, position))
    prefetch(&link_at(ring, position).truncated)  # which may lie in the next line of the cache
    prefetch(ring.rewards.bases[0] + position * ring.rewards.width)


cdef inline int64_t following(Ring ring, int64_t position) noexcept:
    cdef Link* link = link_at(ring, max(position, 0))
    return NONE if position == NONE or link.terminated or link.truncated or link.following < 0 else link.following


cdef void lay_runs(Ring ring, int64_t* starts, int64_t* runs, double* weights, Py_ssize_t n, int length) noexcept:
    """A run's steps have the weight of its start. It goes backwards, as it spreads those in place."""
    cdef Py_ssize_t i, at
    for i in range(n - 1, -1, -1):
        weight = weights[i]
        for at in range(i * length, (i + 1) * length):
            runs[at] = starts[i] if at == i * length else following(ring, runs[at - 1])
            weights[at] = 0 if runs[at] == NONE else weight


cdef void add_up(
    Ring ring, const int64_t* first, int64_t* last, Py_ssize_t n_step, double gamma, double* rewards, double* discounts,
    Py_ssize_t count,
) noexcept:
    """All returns grow by a step at a time, so that their misses of the cache overlap."""
    cdef Py_ssize_t i, j, step, position, width = ring.rewards.width // sizeof(double)
    cdef double* stored = <double*>ring.rewards.bases[0]
    for i in range(count):
        last[i], discounts[i] = first[i], gamma
    for step in range(1, n_step):
        discount, has_grown = pow(gamma, step + 1), False
        for i in range(count):
            position = max(following(ring, last[min(i + 16, count - 1)]), 0)
            foresee(ring, position)
            position = following(ring, last[i])
            if position != NONE:
                for j in range(width):
                    rewards[i * width + j] += discounts[i] * stored[position * width + j]
                last[i], discounts[i], has_grown = position, discount, True
        if not has_grown:
            break


cdef inline void list_frames(Ring ring, int64_t position, bint is_next, int64_t* slots, Py_ssize_t frames) noexcept:
    """The slots of a transition's stack, oldest first. An episode's first observation stands for those before it."""
    cdef Link* link = link_at(ring, max(position, 0))
    if position == NONE or is_next:
        frames -= 1
        slots[frames] = NONE if position == NONE else <int64_t>link.next_observation
    for frames in range(frames - 1, -1, -1):
        slots[frames] = link.observation
        if frames and link.previous >= 0:
            link = link_at(ring, link.previous)
