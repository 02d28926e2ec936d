"""Each environment's latest observations, leaf by leaf."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport Shape, one_axis
from spacecodec._codec.spares cimport Spares
from spacecodec._codec.take cimport unstack
from spacecodec._engine cimport IS_FIRST, IS_TRANSITION, STARTS_EPISODE, STEPPED, UNOBSERVED
from spacecodec._wire.values cimport copy
from spacecodec.wrappers._relay cimport Results
from spacecodec.wrappers._tracker cimport mask_for

import math
from collections import deque
from copy import deepcopy

import numpy as np
from gymnasium.vector.utils import batch_space

from spacecodec._codec.compile import compile_space, leaves, snapshot

cnp.import_array()


def as_stored(space, value):
    """`value` in the dtypes of `space`."""
    cdef Tree tree = compile_space(space)
    return unstack(tree, tree.stack([value]), 1)[0]


@cython.final
@cython.auto_pickle(True)
cdef class FrameStacks:
    """`padding` is the observation that stands before an episode's first, or None to repeat that one.

    `axes` has, by the path of each leaf to stack, the axis that its frames are joined along, or None for a new one.
    """

    cdef object space
    cdef object stacked_space
    cdef Tree tree
    cdef list frames
    cdef bint has_finals
    cdef cnp.ndarray is_empty  # by environment, until all have had a frame; one may have been reset before we came
    cdef Py_ssize_t num_envs

    def __init__(self, space, stacked_space, Py_ssize_t num_envs, Py_ssize_t size, padding, bint has_finals, axes):
        cdef LeafNode leaf
        self.space, self.stacked_space, self.has_finals, self.num_envs = space, stacked_space, has_finals, num_envs
        self.tree, self.frames = compile_space(snapshot(space, stacked_space)), []  # `batch_space` may sort the keys
        self.is_empty = np.ones(num_envs, bool)
        spaces = {each.path: each.space for each in leaves(space)}
        paddings = [None] * len(self.tree.leaves) if padding is None else self.tree.split(padding)
        for leaf in self.tree.leaves:
            if leaf.path not in axes:
                self.frames.append(None)
            elif leaf.is_array:
                self.frames.append(ArrayFrames(leaf, num_envs, size, paddings[leaf.index], axes[leaf.path]))
            else:
                self.frames.append(ValueFrames(spaces[leaf.path], num_envs, size, paddings[leaf.index]))

    def update(self, Results results not None):
        """Replace the observations, final ones included, by the stacks that they complete."""
        if results.num_envs != self.num_envs:
            raise ValueError(f"the frames are those of {self.num_envs} environments, not of {results.num_envs}")
        rows = results.final_rows() if self.has_finals and results.rewards is not None else None
        cdef dict kinds = {**(results.agent_kinds or {}), None: results.kinds}
        if rows is not None:
            steps = {key: (own[rows] & IS_TRANSITION != 0) * np.uint8(STEPPED) for key, own in kinds.items()}
            finals = self.add(results.read_finals(self.space, rows), results.env_ids[rows], steps)
        results.observations = self.add(results.observations, results.env_ids, kinds)
        if rows is not None:
            results.write_finals(self.stacked_space, rows, finals)

    cdef object add(self, object batch, cnp.ndarray env_ids, dict kinds):
        """`kinds` are those of the rows under None, and under any agent's name its own."""
        cdef cnp.ndarray own
        cdef list parts = self.tree.split(batch)
        cdef LeafNode leaf
        if self.is_empty is not None:
            kinds = {key: np.where(self.is_empty[env_ids], np.uint8(STARTS_EPISODE), kinds[key]) for key in kinds}
            self.is_empty[env_ids] = False
            self.is_empty = self.is_empty if self.is_empty.any() else None
        for leaf in self.tree.leaves:
            if self.frames[leaf.index] is not None:
                own = mask_for(kinds, leaf.path[0] if leaf.path else None)
                parts[leaf.index] = (<Frames>self.frames[leaf.index]).add(
                    leaf, parts[leaf.index], <int64_t*>env_ids.data, <uint8_t*>own.data, env_ids.shape[0])
        return self.tree.root.join(parts)


@cython.auto_pickle(True)
cdef class Frames:
    cdef object add(self, LeafNode leaf, object batch, int64_t* env_ids, uint8_t* kinds, Py_ssize_t count):
        """Take in the rows that are new, into a cleared stack where they start an episode. Returns the stacks."""
        raise NotImplementedError


@cython.final
@cython.auto_pickle(True)
cdef class ArrayFrames(Frames):
    """A ring for each environment, so that a step moves no frame but into the ring and out to the caller."""

    cdef cnp.ndarray rings
    cdef cnp.ndarray oldest
    cdef cnp.ndarray padding
    cdef tuple joined_shape  # or None, for a new axis
    cdef Py_ssize_t pieces  # how many parts of a frame lie apart in the result
    cdef Spares spares

    def __init__(self, ArrayLeaf leaf, Py_ssize_t num_envs, Py_ssize_t size, padding, axis):
        self.pieces, self.spares = max(math.prod(leaf.shape[:axis or 0]), 1), Spares(1)
        if axis is not None:
            self.joined_shape = (*leaf.shape[:axis], size * leaf.shape[axis], *leaf.shape[axis + 1:])
        self.rings, self.oldest = np.zeros((num_envs, size, *leaf.shape), leaf.dtype), np.zeros(num_envs, np.intp)
        if padding is not None:
            self.padding = leaf.fit(padding).reshape(leaf.shape).copy()

    cdef object add(self, LeafNode leaf, object batch, int64_t* env_ids, uint8_t* kinds, Py_ssize_t count):
        cdef Shape shape
        cdef cnp.ndarray rows = (<ArrayLeaf>leaf).fit_batch(batch, one_axis(&shape, count))
        cdef Py_ssize_t row, position, size = self.rings.shape[1], width = leaf.packed_size
        cdef Py_ssize_t i, piece = width // self.pieces
        cdef Py_ssize_t* oldest
        shape.ndim, shape.dims[1] = 2, size
        cdef cnp.ndarray stacks = self.spares.batch(<ArrayLeaf>leaf, &shape, count * size)
        for row in range(count):
            ring, oldest = self.rings.data + env_ids[row] * size * width, <Py_ssize_t*>self.oldest.data + env_ids[row]
            frame, stack = rows.data + row * width, stacks.data + row * size * width
            for position in range(size if starts_afresh(kinds[row]) else 0):
                memcpy(ring + position * width, frame if self.padding is None else self.padding.data, width)
            if is_new(kinds[row]):
                memcpy(ring + oldest[0] * width, frame, width)
                oldest[0] = (oldest[0] + 1) % size
            for position in range(size):
                frame = ring + (oldest[0] + position) % size * width
                for i in range(self.pieces):
                    copy(stack + (i * size + position) * piece, frame + i * piece, piece)
        return stacks if self.joined_shape is None else (<object>stacks).reshape(count, *self.joined_shape)


@cython.final
@cython.auto_pickle(True)
cdef class ValueFrames(Frames):
    """A queue for each environment, for a leaf that is not an array."""

    cdef list queues
    cdef object padding
    cdef Tree stacked

    def __init__(self, space, Py_ssize_t num_envs, Py_ssize_t size, padding):
        self.padding, self.stacked = deepcopy(padding), compile_space(batch_space(space, size))
        self.queues = [deque(maxlen=size) for _ in range(num_envs)]

    cdef object add(self, LeafNode leaf, object batch, int64_t* env_ids, uint8_t* kinds, Py_ssize_t count):
        cdef list values = deepcopy(leaf.unbatch(batch)), stacks = []
        cdef Py_ssize_t row
        if len(values) != count:
            raise ValueError(f"expected an observation for each of {count} environments, got {len(values)}")
        for row in range(count):
            queue = self.queues[env_ids[row]]
            if starts_afresh(kinds[row]):
                queue.extend([values[row] if self.padding is None else self.padding] * queue.maxlen)
            if is_new(kinds[row]):
                queue.append(values[row])
            stacks.append(leaf.rebatch(list(queue)))
        return self.stacked.stack(stacks)  # which copies the values


cdef inline bint starts_afresh(uint8_t kind) noexcept:
    """Whether a row begins an episode, or has an agent that has just appeared."""
    return kind & (STARTS_EPISODE | IS_FIRST)


cdef inline bint is_new(uint8_t kind) noexcept:
    """Whether a row has a frame to add, which that of a restart or of an absent agent has not."""
    return starts_afresh(kind) or kind & (STEPPED | UNOBSERVED) == STEPPED
