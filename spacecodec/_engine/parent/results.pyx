"""Where each environment's last result lies, and batches of those observations, which are copied or lent."""

cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode
from spacecodec._codec.selection cimport Shape, one_axis
from spacecodec._codec.spares cimport Spares
from spacecodec._engine.parent.loans cimport loans_for
from spacecodec._engine.protocol.batches cimport (
    EnvIds, RowFormat, RowFormats, bits_in, end_of_equal, format_like, ids_of, is_lent, observation_layout,
    outcome_layout, row_span,
)
from spacecodec._engine.protocol.requests cimport BLANK_BUFFER, BUFFERS, RING, Request, Status
from spacecodec._engine.transport.interface cimport Transport
from spacecodec._os.platform cimport Region
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.values cimport Reader, Writer, copy as copy_bytes, get_block, put, reader


cdef enum:
    MIN_IN_PLACE_BYTES = 4096


@cython.final
cdef class FormatChooser:
    """Chooses the format that workers are to try for their infos.

    It looks at an info whenever those in payloads have outnumbered those in columns by two whole batches. A format is
    defined only once it has been seen twice running, since the room for formats is never given back.
    """

    def __init__(self, RowFormats formats):
        self.formats = formats

    cdef int observe(self, Py_ssize_t in_columns, Py_ssize_t in_payloads, const Reader* example) except -1:
        """`example` is one of the infos in payloads, if there are any."""
        self.misses = max(self.misses + in_payloads - in_columns, 0)
        if in_payloads == 0 or self.misses < 2 * self.formats.rows:
            return 0
        cdef Py_ssize_t size = example.end - example.at
        cdef RowFormat format = self.formats.find(example.at, size)
        if format is None and self.candidate is not None and self.candidate.fits(example.at, size):
            format = self.formats.define(example.at, size)
        self.misses, self.candidate = 0, format_like(example.at[:size]) if size < self.formats.room else None
        if format is not None:
            self.current = format.id
        return 0


@cython.final
cdef class LastResults:
    """Without `copy`, each whole batch of observations is in the same memory. Large ones may be written in place."""

    def __init__(self, Transport transport, setup, bint copy):
        cdef Py_ssize_t num_envs = transport.batches.num_envs, num_rows = transport.batches.num_rows
        self.batches, self.info_chooser = transport.batches, FormatChooser(transport.batches.info_formats)
        self.observations = observation_layout(setup.observations, self.batches)
        self.outcomes = outcome_layout(setup.outcomes, num_rows)
        self.loans = loans_for(self.observations, self.batches, transport.file) if copy else None
        self.spares = Spares(len(setup.observations.leaves))
        self.reused = None if copy else [None] * len(setup.observations.leaves)
        # A leaf that is not an array would lag behind those written in place.
        is_arrays = all([(<LeafNode>leaf).is_array for leaf in setup.observations.leaves])
        is_large = setup.observations.array_bytes * num_rows >= MIN_IN_PLACE_BYTES * num_envs
        self.is_shared = transport.file is not None and not transport.copies_rows
        self.in_place = not copy and self.is_shared and is_arrays and is_large
        self.storage, self.payloads, self.slots = bytearray(3 * num_envs + num_rows), [None] * num_envs, EnvIds()
        self.last_buffers = <uint8_t*><char*>self.storage
        self.statuses, self.info_formats = self.last_buffers + num_envs, self.last_buffers + 2 * num_envs
        self.row_kinds = self.last_buffers + 3 * num_envs
        memset(self.last_buffers, BLANK_BUFFER, num_envs)

    cdef int choose_buffers(self, EnvIds ids, Request request, Request* requests, bint any_abandoned) except -1:
        """Give each of `ids` the request, with a buffer that is not on loan and does not hold its last observation."""
        cdef unsigned int lent = 0 if self.loans is None else self.loans.on_loan(), taken = lent
        cdef Py_ssize_t env_id
        request.in_place, request.info_format = self.in_place and request.in_lock_step, self.info_chooser.current
        if self.wants_ring and not (request.in_lock_step or any_abandoned) and self.loans.reserve_places(ids):
            request.buffer = RING
        elif not request.in_place:
            for span in ids.spans[:ids.length]:
                while span.start < span.stop:
                    taken |= 1u << self.last_buffers[span.start]
                    span.start = end_of_equal(self.last_buffers, span.start, span.stop, 1)
            request.buffer = first_free(taken)  # a batch that lies in one buffer is a single block
        for span in ids.spans[:ids.length]:
            for env_id in range(span.start, span.stop):
                requests[env_id] = request
            for env_id in range(span.start, span.stop if BUFFERS <= request.buffer != RING else 0):
                requests[env_id].buffer = first_free(lent | 1u << self.last_buffers[env_id])
        return 0

    cdef dict accept(self, EnvIds ids, const Request* requests):
        """Make each good reply its environment's last result. Returns the failures by id, or None."""
        cdef dict failures = None
        cdef Py_ssize_t start, stop
        cdef uint8_t status
        for span in ids.spans[:ids.length]:
            stop = span.start
            while stop < span.stop:
                start, status = stop, self.batches.statuses[stop]
                stop = end_of_equal(self.batches.statuses, start, span.stop, 1)
                stop = end_of_equal(requests, start, stop, sizeof(Request))
                if status & Status.FAILED:
                    failures = (failures or {}) | {each: self.batches.pop_reply(each) for each in range(start, stop)}
                    continue
                if (status | bits_in(self.statuses, start, stop)) & Status.HAS_PAYLOAD:
                    for env_id in range(start, stop):
                        self.payloads[env_id] = self.batches.pop_reply(env_id)
                memset(self.last_buffers + start, requests[start].buffer, stop - start)
                if self.loans is not None:
                    self.loans.note_places(start, stop, requests[start].buffer == RING)
                rows = row_span(self.batches, start, stop)
                memcpy(self.row_kinds + rows.start, self.batches.row_kinds + rows.start, rows.stop - rows.start)
                memset(self.statuses + start, status, stop - start)
                info_format = requests[start].info_format if status & Status.INFO_IN_COLUMNS else 0
                memset(self.info_formats + start, info_format, stop - start)
        return failures

    cdef int blank_if_torn(self, Py_ssize_t env_id) except -1:
        """For an environment whose worker is gone. Only a write in place can have damaged its last observation."""
        cdef LeafNode leaf
        rows, memory = row_span(self.batches, env_id, env_id + 1), self.batches.observations
        if self.batches.statuses[env_id] & Status.OVERWRITING:
            for leaf in self.observations.tree.leaves:  # all are arrays
                memset(column(self, memory, leaf, rows.start), 0, (rows.stop - rows.start) * leaf.packed_size)
        return 0

    cdef Sections sections(self, Py_ssize_t env_id) except *:
        cdef Sections sections
        cdef uint8_t status = self.statuses[env_id]
        memset(&sections, 0, sizeof(Sections))
        if status & Status.HAS_PAYLOAD:
            sections.observation = reader(self.payloads[env_id], len(<bytes>self.payloads[env_id]))
            if status & Status.HAS_FINAL:
                get_block(&sections.observation, &sections.final_info)
                get_block(&sections.observation, &sections.final_observation)
            if status & Status.INFO_IN_PAYLOAD:
                get_block(&sections.observation, &sections.info)
        return sections

    cdef object value_at(self, Py_ssize_t slot, Reader* rest):
        """The leaves of one observation: copies of its rows, and the others from `rest`."""
        cdef LeafNode leaf
        return [
            (<ArrayLeaf>leaf).detached(column(self, self.batches.observations, leaf, slot)) if leaf.is_array
            else leaf.blank() if rest.at == NULL else leaf.unpack(rest)
            for leaf in self.observations.tree.leaves
        ]

    cdef bytes packed(self, Py_ssize_t env_id):
        """The kinds of an environment's last rows, and its observation."""
        cdef Sections sections = self.sections(env_id)
        cdef Writer out = Writer()
        tree, rows = self.observations.tree, row_span(self.batches, env_id, env_id + 1)
        put(out, self.row_kinds + rows.start, rows.stop - rows.start)
        if self.batches.row_starts is None:
            tree.pack(tree.root.join(self.value_at(self.last_slot(env_id), &sections.observation)), out)
        else:
            tree.pack_batch(self.batch(ids_of([env_id]), False), out)
        return out.to_bytes()

    cdef object batch(self, EnvIds ids, bint is_whole):
        """The last observations of `ids`. `is_whole` says that they are all, and may be lent or reused."""
        cdef EnvIds slots = self.last_slots(ids)
        cdef Py_ssize_t count = slots.count, first = slots.spans[0].start if slots.length == 1 else -1
        cdef Shape shape
        cdef Region memory = self.batches.observations, loan = None
        cdef list parts = [None] * len(self.observations.tree.leaves)
        cdef bytearray cursors = None
        cdef LeafNode leaf
        one_axis(&shape, count)
        if self.loans is not None and count:
            self.wants_ring = not is_whole and self.is_shared and self.loans.suits_ring(count)
            if first >= (0 if is_whole else RING * self.batches.num_rows):
                loan = self.loans.lend(first, count)
        for leaf in self.observations.tree.leaves:
            if not leaf.is_array:
                cursors = cursors or start_cursors(self, ids)
                part = next_values(self, leaf, <Reader*><char*>cursors, ids)
            elif loan is not None and is_lent(leaf, count):
                part = (<ArrayLeaf>leaf).view_batch(column(self, loan, leaf, first), &shape, NULL, loan)
            elif is_whole and self.in_place and first == 0:
                part = (<ArrayLeaf>leaf).view_batch(column(self, memory, leaf, 0), &shape, NULL, memory)
            else:
                if is_whole and self.reused is not None:
                    if self.reused[leaf.index] is None:
                        self.reused[leaf.index] = (<ArrayLeaf>leaf).empty_batch(&shape)
                    part = self.reused[leaf.index].view()  # ours stays safe from `resize`
                else:
                    part = self.spares.batch(<ArrayLeaf>leaf, &shape, count)
                gather(slots, data_of(part), column(self, memory, leaf, 0), leaf.packed_size)
            parts[leaf.index] = part
        return self.observations.tree.root.join(parts)

    cdef EnvIds last_slots(self, EnvIds ids):
        cdef Py_ssize_t start, stop, slot
        self.slots.clear()
        for span in ids.spans[:ids.length]:
            stop = span.start
            while stop < span.stop:
                start, stop = stop, end_of_equal(self.last_buffers, stop, span.stop, 1)
                stop = start + 1 if self.last_buffers[start] == RING else stop
                slot, rows = self.last_slot(start), row_span(self.batches, start, stop)
                self.slots.append(slot, slot + rows.stop - rows.start)
        return self.slots

    cdef Py_ssize_t last_slot(self, Py_ssize_t env_id) noexcept:
        cdef Py_ssize_t buffer = self.last_buffers[env_id], row = row_span(self.batches, env_id, env_id + 1).start
        return buffer * self.batches.num_rows + (self.loans.anchors[env_id] if buffer == RING else row)


cdef inline char* column(LastResults results, Region memory, LeafNode leaf, Py_ssize_t slot) noexcept:
    return memory.data + results.observations.columns[leaf.index].offset + slot * leaf.packed_size


cdef inline void gather(EnvIds slots, char* batch, const char* column, Py_ssize_t size) noexcept:
    for span in slots.spans[:slots.length]:
        copy_bytes(batch, column + span.start * size, (span.stop - span.start) * size)
        batch += (span.stop - span.start) * size


cdef inline int first_free(unsigned int taken) noexcept:
    cdef int buffer = 0
    while taken & (1u << buffer):
        buffer += 1
    return buffer


cdef bytearray start_cursors(LastResults results, EnvIds ids):
    """A Reader for each of `ids`, at the leaves of its observation that are not arrays."""
    cdef bytearray cursors = bytearray(ids.count * sizeof(Reader))
    cdef Py_ssize_t row
    for row, env_id in enumerate(ids):
        (<Reader*><char*>cursors)[row] = results.sections(env_id).observation
    return cursors


cdef object next_values(LastResults results, LeafNode leaf, Reader* cursors, EnvIds ids):
    cdef list values = []
    for env_id in ids:
        rows = row_span(results.batches, env_id, env_id + 1)
        for _ in range(rows.start, rows.stop):
            values.append(leaf.blank() if cursors.at == NULL else leaf.unpack(cursors))
        cursors += 1
    return leaf.rebatch(values)
