"""Where each environment's last result lies, and batches of those observations, which are copied or lent."""

cimport cython
from libc.stdint cimport uint32_t, uint8_t
from libc.string cimport memcpy, memset

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode
from spacecodec._codec.selection cimport Selection
from spacecodec._engine.protocol.batches cimport (
    EnvIds, RowFormat, RowFormats, bits_in, end_of_equal, format_like, ids_of, observation_layout, outcome_layout,
    row_span,
)
from spacecodec._engine.protocol.requests cimport BLANK_BUFFER, BUFFERS, Request, Status
from spacecodec._engine.transport.interface cimport Transport
from spacecodec._os.platform cimport (
    Handle, MemoryFile, Region, borrow, close_handle, has_diverged, map_file, open_pagemap, round_up, touch,
)
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.values cimport Reader, Writer, get_block, put, reader

import mmap
import weakref

from spacecodec._os.system import at_fork


cdef enum:
    # Two buffers are never lent: one holds an environment's last observation while the other takes its next.
    MAX_LOANS = BUFFERS - 2
    PAUSE_STEPS = 500
    MIN_LOAN_BYTES = 1 << 18  # below this, copying a leaf's batch is faster than lending it
    MIN_IN_PLACE_BYTES = 4096

cdef Py_ssize_t PAGE = mmap.ALLOCATIONGRANULARITY
cdef set lenders = set()  # of weak references. The callback of a WeakSet is Python code, which would swallow a Ctrl-C


cdef Loans loans_for(Layout layout, MemoryFile file):
    """For observations at the start of `file`. None where lending cannot pay or work."""
    cdef Py_ssize_t num_rows = layout.header.shape.dims[1]
    cdef LeafNode leaf
    lent = [
        (layout.columns[leaf.index].offset, num_rows * leaf.packed_size)
        for leaf in layout.tree.leaves if is_lent(leaf, num_rows)
    ]
    if file is None or not lent:
        return None
    cdef Loans loans = Loans.__new__(Loans)
    loans.file, loans.size, loans.pagemap = file, round_up(layout.nbytes, PAGE), open_pagemap()
    loans.mappings, loans.loans = [None] * BUFFERS, [None] * BUFFERS
    loans.pages = [[pages_of(offset + buffer * size, size) for offset, size in lent] for buffer in range(BUFFERS)]
    if loans.pagemap < 0 or not loans.can_see_writes():
        return None
    lenders.add(weakref.ref(loans, lenders.discard))
    return loans


cdef tuple pages_of(Py_ssize_t offset, Py_ssize_t size):
    cdef Py_ssize_t start = offset - offset % PAGE
    return start, round_up(offset + size, PAGE) - start


@cython.final
cdef class Loans:
    """Large observations are lent to the caller instead of being copied.

    A loan is a copy-on-write mapping, so whatever the caller does to its batch, the buffer keeps the true observations
    for a partial reset or a restart. No worker is pointed at a buffer again until its loan is gone.
    """

    cdef MemoryFile file
    cdef Handle pagemap
    cdef Py_ssize_t size
    cdef list pages  # by buffer: the offset and size of the pages of each leaf that is lent
    cdef list mappings  # by buffer: a private mapping, kept from loan to loan so that reading it takes no page faults
    cdef list loans  # by buffer: a weak reference to what the caller's views hold
    cdef int pause
    cdef object __weakref__

    def __cinit__(self):
        self.pagemap = -1

    def __dealloc__(self):
        if self.pagemap >= 0:
            close_handle(self.pagemap)

    cdef unsigned int on_loan(self) except? 0:
        """A bit for each buffer that something still refers to."""
        cdef int buffer
        cdef unsigned int bits = 0
        for buffer in range(BUFFERS):
            if self.loan_of(buffer) is not None:
                bits |= 1u << buffer
        return bits

    cdef Region loan_of(self, int buffer):
        with cython.critical_section(self):  # any thread may fork, and so detach the loans
            reference = self.loans[buffer]
        return None if reference is None else reference()

    cdef Region lend(self, int buffer):
        """Memory like that of the observations, in which the caller may keep the buffer; or None, to copy it."""
        cdef Py_ssize_t offset, size
        if self.pause:
            self.pause -= 1
            return None
        cdef unsigned int lent = self.on_loan()
        if lent & (1u << buffer) or (<object>lent).bit_count() >= MAX_LOANS:
            return None
        cdef Region mapping
        with cython.critical_section(self):
            mapping = self.mappings[buffer]
        if mapping is None:
            mapping = self.new_mapping()
        for offset, size in self.pages[buffer]:
            if mapping is None or has_diverged(self.pagemap, mapping.data + offset, size):
                # The caller writes to its batches, and a page fault for each page costs more than a copy.
                with cython.critical_section(self):
                    self.mappings, self.pause = [None] * BUFFERS, PAUSE_STEPS
                return None
        cdef Region loan = borrow(mapping)
        reference = weakref.ref(loan)
        with cython.critical_section(self):
            self.mappings[buffer], self.loans[buffer] = mapping, reference
        return loan

    cdef Region new_mapping(self):
        try:
            return map_file(self.file, self.size, 0, True)
        except OSError:
            return None

    cdef bint can_see_writes(self) except -1:
        """Lending is safe only if the kernel reports a write to a loan, which a sandbox's may not."""
        cdef Region trial = self.new_mapping()
        if trial is None or has_diverged(self.pagemap, trial.data, PAGE):
            return False
        touch(<uint32_t*>trial.data)
        return has_diverged(self.pagemap, trial.data, PAGE)


def _detach_loans():
    """Give each loan its own copy of every page. A forked child would hold it on after we had seen it go."""
    cdef Loans loans
    cdef Region loan
    cdef Py_ssize_t page
    for loans in filter(None, [reference() for reference in lenders.copy()]):
        for buffer in range(BUFFERS):
            loan = loans.loan_of(buffer)
            if loan is not None:
                for offset, size in loans.pages[buffer]:
                    for page in range(offset, offset + size, PAGE):
                        touch(<uint32_t*>(loan.data + page))
                with cython.critical_section(loans):
                    if loans.loan_of(buffer) is loan:  # else another thread has detached it, and it is lent anew
                        loans.mappings[buffer] = loans.loans[buffer] = None


at_fork(before=_detach_loans)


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
        self.observations = observation_layout(setup.observations, num_rows)
        self.outcomes = outcome_layout(setup.outcomes, num_rows)
        self.loans = loans_for(self.observations, transport.file) if copy else None
        self.reused = None if copy else [None] * len(setup.observations.leaves)
        # A leaf that is not an array would lag behind those written in place.
        is_arrays = all([(<LeafNode>leaf).is_array for leaf in setup.observations.leaves])
        is_large = setup.observations.array_bytes * num_rows >= MIN_IN_PLACE_BYTES * num_envs
        self.in_place = not copy and transport.file is not None and is_arrays and is_large
        self.storage, self.payloads, self.slots = bytearray(3 * num_envs + num_rows), [None] * num_envs, EnvIds()
        self.last_buffers = <uint8_t*><char*>self.storage
        self.statuses, self.info_formats = self.last_buffers + num_envs, self.last_buffers + 2 * num_envs
        self.row_kinds = self.last_buffers + 3 * num_envs
        memset(self.last_buffers, BLANK_BUFFER, num_envs)

    cdef int choose_buffers(self, EnvIds ids, Request request, Request* requests) except -1:
        """Give each of `ids` the request, with a buffer that is not on loan and does not hold its last observation."""
        cdef unsigned int lent = 0 if self.loans is None else (<Loans>self.loans).on_loan(), taken = lent
        cdef Py_ssize_t env_id
        request.in_place, request.info_format = self.in_place and request.in_lock_step, self.info_chooser.current
        if not request.in_place:
            for span in ids.spans[:ids.length]:
                while span.start < span.stop:
                    taken |= 1u << self.last_buffers[span.start]
                    span.start = end_of_equal(self.last_buffers, span.start, span.stop, 1)
            request.buffer = first_free(taken)  # a batch that lies in one buffer is a single block
        for span in ids.spans[:ids.length]:
            for env_id in range(span.start, span.stop):
                requests[env_id] = request
            for env_id in range(span.start, span.stop if request.buffer >= BUFFERS else 0):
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

    cdef object value_at(self, Py_ssize_t buffer, Py_ssize_t env_id, Reader* rest):
        """The leaves of one observation: copies of its rows, and the others from `rest`."""
        cdef LeafNode leaf
        cdef Py_ssize_t slot = buffer * self.batches.num_envs + env_id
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
            tree.pack(tree.root.join(self.value_at(self.last_buffers[env_id], env_id, &sections.observation)), out)
        else:
            tree.pack_batch(self.batch(ids_of([env_id]), False), out)
        return out.to_bytes()

    cdef object batch(self, EnvIds ids, bint is_whole):
        """The last observations of `ids`. `is_whole` says that they are all, and may be lent or reused."""
        cdef Selection rows = self.select_rows(ids)
        cdef Region memory = self.batches.observations, loan = None
        cdef list parts = [None] * len(self.observations.tree.leaves)
        cdef bytearray cursors = None
        cdef LeafNode leaf
        if is_whole and rows.is_view and self.loans is not None:
            loan = (<Loans>self.loans).lend(self.last_buffers[0])
        for leaf in self.observations.tree.leaves:
            if not leaf.is_array:
                cursors = cursors or start_cursors(self, ids)
                part = next_values(self, leaf, <Reader*><char*>cursors, ids)
            elif loan is not None and is_lent(leaf, rows.count):
                part = (<ArrayLeaf>leaf).view_batch(column(self, loan, leaf, rows.first), &rows.shape, NULL, loan)
            elif is_whole and self.in_place and rows.is_view and rows.first == 0:
                part = (<ArrayLeaf>leaf).view_batch(column(self, memory, leaf, 0), &rows.shape, NULL, memory)
            else:
                if is_whole and self.reused is not None:
                    if self.reused[leaf.index] is None:
                        self.reused[leaf.index] = (<ArrayLeaf>leaf).empty_batch(&rows.shape)
                    part = self.reused[leaf.index].view()  # ours stays safe from `resize`
                else:
                    part = (<ArrayLeaf>leaf).empty_batch(&rows.shape)
                rows.gather(data_of(part), column(self, memory, leaf, 0), leaf.packed_size)
            parts[leaf.index] = part
        return self.observations.tree.root.join(parts)

    cdef Selection select_rows(self, EnvIds ids):
        cdef Py_ssize_t start, stop, offset
        self.slots.clear()
        for span in ids.spans[:ids.length]:
            stop = span.start
            while stop < span.stop:
                start, stop = stop, end_of_equal(self.last_buffers, stop, span.stop, 1)
                offset, rows = self.last_buffers[start] * self.batches.num_rows, row_span(self.batches, start, stop)
                self.slots.append(offset + rows.start, offset + rows.stop)
        return self.slots.select()


cdef inline char* column(LastResults results, Region memory, LeafNode leaf, Py_ssize_t slot) noexcept:
    return memory.data + results.observations.columns[leaf.index].offset + slot * leaf.packed_size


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


cdef inline bint is_lent(LeafNode leaf, Py_ssize_t num_rows) noexcept:
    return leaf.is_array and num_rows * leaf.packed_size >= MIN_LOAN_BYTES
