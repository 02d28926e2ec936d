"""Batches for the caller, made from the last replies of some environments."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memset

from spacecodec._wire.arrays cimport data_of
from spacecodec._codec.layout cimport Layout
from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.shapes cimport Shape, one_axis
from spacecodec._os.memory cimport Region
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._wire.stream cimport Reader, copy, reader, take
from spacecodec._wire.values cimport unpack_value
from spacecodec._engine.transport.frames cimport FRAMES, Frames
from spacecodec._engine.parent.infos cimport InfoBatch
from spacecodec._engine.protocol.protocol cimport Reply
from spacecodec._engine.parent.slot cimport Slot, last_of, request_of

cnp.import_array()

cdef enum:
    EMPTY_DICT_BYTES = 9


@cython.final
cdef class Observations:
    """With `in_place`, as for `copy=False`, each whole batch is in the same arrays."""

    def __init__(self, Tree tree not None, Frames frames, Py_ssize_t num_envs, bint in_place):
        self.tree, self.frames, self.in_place = tree, frames, in_place
        self.kept = [None] * len(tree.leaves)
        self.cursors = <Reader*>PyMem_Malloc(num_envs * sizeof(Reader))
        if self.cursors == NULL:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.cursors)

    cdef int choose_frames(self, list slots) except -1:
        """Point each request at a frame that is not on loan and does not hold that environment's last observation."""
        cdef Slot slot
        if self.frames is None:
            return 0
        cdef unsigned int lent = self.frames.on_loan(), taken = lent
        for slot in slots:
            taken |= home_bit(slot)
        cdef int common = first_free(taken)  # only a batch that lies in one frame can be lent
        for slot in slots:
            if self.in_place and slot.in_lock_step:
                request_of(slot).frame = 0
            else:
                request_of(slot).frame = common if common < FRAMES else first_free(lent | home_bit(slot))
        return 0

    cdef object batch(self, list slots, bint is_whole):
        """The last observations of `slots`. `is_whole` says that they are all the environments, in order."""
        cdef Py_ssize_t i
        cdef LeafNode leaf
        cdef list parts = self.hand_over(slots) if is_whole and self.frames is not None else None
        cdef bint has_arrays = parts is not None
        if not has_arrays:
            parts = [None] * len(self.tree.leaves)
        for i in range(len(slots)):
            self.cursors[i] = observation_of(<Slot>slots[i])
        for leaf in self.tree.leaves:
            if not leaf.is_array:
                parts[leaf.index] = leaf.rebatch([next_value(leaf, self.cursors + i) for i in range(len(slots))])
            elif has_arrays:
                continue
            elif is_whole and self.in_place:
                self.kept[leaf.index] = self.stack(<ArrayLeaf>leaf, slots, self.kept[leaf.index])
                parts[leaf.index] = self.kept[leaf.index].view()  # ours stays safe from `resize`
            else:
                parts[leaf.index] = self.stack(<ArrayLeaf>leaf, slots, None)
        return self.tree.root.join(parts)

    cdef object hand_over(self, list slots):
        """Views of the array leaves, or None unless they lie in one frame that the caller can be given."""
        cdef Slot slot = slots[0]
        cdef unsigned int home = home_bit(slot)
        cdef LeafNode leaf
        for slot in slots:
            if home == 0 or home_bit(slot) != home:
                return None
        cdef int frame = last_of(slot).frame
        if self.in_place and frame != 0:
            return None
        cdef Region region = self.frames.region if self.in_place else self.frames.lend(frame)
        if region is None:
            return None
        cdef char* base = region.data + (self.frames.start if self.in_place else 0)
        cdef Layout layout = self.frames.layout
        return [
            (<ArrayLeaf>leaf).view_batch(base + layout.columns[leaf.index].offset, &layout.header.shape, NULL, region)
            if leaf.is_array else None
            for leaf in self.tree.leaves
        ]

    cdef object stack(self, ArrayLeaf leaf, list slots, object out):
        cdef Py_ssize_t i, size = leaf.packed_size
        cdef Shape rows
        if out is None:
            out = leaf.empty_batch(one_axis(&rows, len(slots)))
        cdef char* data = data_of(out)
        cdef Reader* cursors = self.cursors
        for i in range(len(slots)):
            if cursors[i].at == NULL:
                memset(data + i * size, 0, size)
            elif self.frames is None:
                copy(data + i * size, take(cursors + i, size), size)
            else:
                copy(data + i * size, self.row_in_frame(leaf, <Slot>slots[i]), size)
        return out

    cdef char* row_in_frame(self, LeafNode leaf, Slot slot) noexcept:
        return self.frames.row(last_of(slot).frame, leaf, slot.id)

    cdef object single(self, Slot slot):
        """The last observation of one environment, which must have one."""
        cdef LeafNode leaf
        cdef Reader cursor = observation_of(slot)
        return self.tree.root.join([
            (<ArrayLeaf>leaf).detached(self.row_in_frame(leaf, slot)) if leaf.is_array and self.frames is not None
            else leaf.unpack(&cursor)
            for leaf in self.tree.leaves
        ])


cdef inline unsigned int home_bit(Slot slot) noexcept:
    return 1u << last_of(slot).frame if slot.last.size else 0


cdef inline int first_free(unsigned int taken) noexcept:
    cdef int frame = 0
    while taken & (1u << frame):
        frame += 1
    return frame


cdef inline Reader section(Slot slot, Py_ssize_t start, Py_ssize_t end) noexcept:
    return reader(slot.last.data + start, end - start)


cdef inline Reader observation_of(Slot slot) noexcept:
    return section(slot, last_of(slot).observation_at, last_of(slot).info_at) if slot.last.size else Reader(NULL, NULL)


cdef inline object next_value(LeafNode leaf, Reader* cursor):
    return leaf.blank() if cursor.at == NULL else leaf.unpack(cursor)


cdef tuple outcomes(list slots):
    """Rewards, terminations and truncations."""
    cdef cnp.npy_intp i, count = len(slots)
    cdef cnp.ndarray rewards = cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT64, False)
    cdef cnp.ndarray terminations = cnp.PyArray_EMPTY(1, &count, cnp.NPY_BOOL, False)
    cdef cnp.ndarray truncations = cnp.PyArray_EMPTY(1, &count, cnp.NPY_BOOL, False)
    cdef Reply* reply
    for i in range(count):
        reply = last_of(<Slot>slots[i])
        (<double*>rewards.data)[i] = reply.reward
        terminations.data[i], truncations.data[i] = reply.terminated, reply.truncated
    return rewards, terminations, truncations


cdef dict batched_infos(list slots, Py_ssize_t rows, bint by_id):
    """An environment's row is its id if `by_id`, and otherwise its place in `slots`."""
    cdef InfoBatch batch = None
    cdef Py_ssize_t i
    cdef Slot slot
    cdef Reply* reply
    for i in range(len(slots)):
        slot = <Slot>slots[i]
        reply = last_of(slot)
        if reply.observation_at == sizeof(Reply) and slot.last.size - reply.info_at == EMPTY_DICT_BYTES:
            continue
        if batch is None:
            batch = InfoBatch(rows)
        if reply.observation_at > <Py_ssize_t>sizeof(Reply):
            batch.add(slot.id if by_id else i, section(slot, sizeof(Reply), reply.observation_at))
        batch.add(slot.id if by_id else i, section(slot, reply.info_at, slot.last.size))
    return {} if batch is None else batch.build()


cdef list separate_infos(list slots):
    """For each environment, its info, and the dict of "final_info" and "final_obs" or None."""
    cdef Slot slot
    cdef Reader final, info
    infos = []
    for slot in slots:
        final = section(slot, sizeof(Reply), last_of(slot).observation_at)
        info = section(slot, last_of(slot).info_at, slot.last.size)
        infos.append((unpack_value(&info), unpack_value(&final) if final.at < final.end else None))
    return infos
