"""The batches that requests and results lie in, with a row for each environment.

The parent and each worker have their own Batches. Over shared memory they are the same bytes; otherwise each has
private memory, and the transport copies the rows that a request or a reply is about.
"""

cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._engine.protocol.formats cimport formats_at
from spacecodec._engine.protocol.requests cimport BLANK_BUFFER
from spacecodec._os.memory cimport Region, borrow, round_up

from itertools import accumulate

from spacecodec._engine.protocol.handshake import Geometry


cdef enum:
    LINE = 128
    # Room for one environment. What does not fit takes a slower way.
    INFO_BYTES = 48 << 10
    CALL_BYTES = 8 << 10
    RAGGED_BYTES = 1 << 20


cdef Layout observation_layout(Tree tree, Py_ssize_t num_envs):
    return Layout(tree, (BLANK_BUFFER + 1, num_envs), 0)


cdef Layout outcome_layout(Tree tree, Py_ssize_t num_envs):
    return Layout(tree, num_envs, 0)


def plan(setup, list env_ranges):
    """The Geometry for the trees of a Setup."""
    cdef Py_ssize_t num_envs = sum(map(len, env_ranges))
    cdef Layout observations = observation_layout(setup.observations, num_envs)
    cdef Layout outcomes = outcome_layout(setup.outcomes, num_envs)
    # An action may come with eight bytes an element, whatever its space says, and has a tag and a shape.
    action_bytes = sum([
        leaf.packed_size // leaf.dtype.itemsize * 8 + 3 + 8 * len(leaf.shape)
        for leaf in setup.actions.leaves if (<LeafNode>leaf).is_array
    ])
    action_room = 4 * (action_bytes + 64)
    sizes = observations.nbytes, outcomes.nbytes, action_room * (1 + num_envs), INFO_BYTES * (1 + num_envs)
    return Geometry(
        env_ranges=env_ranges,
        ends=tuple(accumulate([round_up(size, LINE) for size in (*sizes, 8 * num_envs, 8 * num_envs, num_envs)])),
        observation_columns=columns_of(observations),
        outcome_columns=columns_of(outcomes),
        action_room=action_room,
        request_room=CALL_BYTES + action_bytes + ragged_room(setup.actions),
        reply_room=INFO_BYTES + 2 * ragged_room(setup.observations),
    )


cdef list columns_of(Layout layout):
    cdef LeafNode leaf
    return [(layout.columns[leaf.index].offset, leaf.packed_size) for leaf in layout.tree.leaves if leaf.is_array]


cdef object ragged_room(Tree tree):
    sizes = [leaf.packed_size for leaf in tree.leaves if not (<LeafNode>leaf).is_array]
    return sum([RAGGED_BYTES if size < 0 else size for size in sizes])


@cython.final
cdef class Batches:
    def __init__(self, geometry, Region memory not None):
        cdef Py_ssize_t outcomes, actions, infos, times, seconds, statuses
        outcomes, actions, infos, times, seconds, statuses, _ = geometry.ends
        self.geometry, self.memory, self.num_envs = geometry, memory, sum(map(len, geometry.env_ranges))
        self.observations = borrow(memoryview(memory)[:outcomes])
        self.outcomes = borrow(memoryview(memory)[outcomes:actions])
        self.action_formats = formats_at(memory.data + actions, geometry.action_room, self.num_envs)
        self.info_formats = formats_at(memory.data + infos, INFO_BYTES, self.num_envs)
        self.finish_times, self.step_seconds = <double*>(memory.data + times), <double*>(memory.data + seconds)
        self.statuses = <uint8_t*>(memory.data + statuses)
        self.request_payloads, self.reply_payloads = [None] * self.num_envs, [None] * self.num_envs
