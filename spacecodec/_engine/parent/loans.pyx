"""Large observations are lent to the caller instead of being copied.

A loan is a copy-on-write mapping, so whatever the caller does to its batch, the true observations stay for a partial
reset or a restart. No worker is pointed at a slot again until its loan is gone.

A lock step fills one buffer. Which steps will finish first is known only afterwards, so those take the places of a ring
as they finish, and a batch of them lies side by side too. While the ring has no room, they use the buffers.
"""

cimport cython
from libc.stdint cimport int32_t, uint32_t

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.node cimport LeafNode
from spacecodec._engine.protocol.batches cimport Batches, EnvIds, is_lent
from spacecodec._engine.protocol.requests cimport BUFFERS, RING, RING_BUFFERS
from spacecodec._os.platform cimport (
    MemoryFile, Region, borrow, close_handle, has_diverged, load, map_file, open_pagemap, round_up, touch,
)

import mmap
import weakref

from spacecodec._os.system import at_fork


cdef enum:
    # Two buffers are never lent: one holds an environment's last observation while the other takes its next.
    MAX_LOANS = BUFFERS - 2
    PAUSE_STEPS = 500

cdef Py_ssize_t PAGE = mmap.ALLOCATIONGRANULARITY
cdef set lenders = set()  # of weak references. The callback of a WeakSet is Python code, which would swallow a Ctrl-C


cdef Loans loans_for(Layout layout, Batches batches, MemoryFile file):
    """For observations at the start of `file`. None where lending cannot pay or work."""
    leaves = [leaf for leaf in layout.tree.leaves if is_lent(leaf, batches.num_rows)]
    if file is None or not leaves:
        return None
    cdef Loans loans = Loans.__new__(Loans)
    loans.layout, loans.batches, loans.file, loans.pagemap = layout, batches, file, open_pagemap()
    loans.leaves, loans.loans, loans.storage = leaves, [], bytearray(b"\xff" * (batches.num_envs * sizeof(int32_t)))
    loans.anchors = <int32_t*><char*>loans.storage
    if loans.pagemap < 0 or not can_see_writes(loans):
        return None
    lenders.add(weakref.ref(loans, lenders.discard))
    return loans


@cython.final
cdef class Loan:
    cdef Py_ssize_t first, count  # of its slots
    cdef list pages  # the offset and size of those of each leaf
    cdef object memory  # a weak reference to what the caller's views hold
    cdef bint is_detached


@cython.final
cdef class Loans:
    """Any thread may fork, and so detach the loans. What that touches is under a critical section."""

    def __cinit__(self):
        self.pagemap = -1

    def __dealloc__(self):
        if self.pagemap >= 0:
            close_handle(self.pagemap)

    cdef list current(self):
        """The loans that something still refers to."""
        cdef Loan loan
        with cython.critical_section(self):
            self.loans = [loan for loan in self.loans if not loan.is_detached and loan.memory() is not None]
            return self.loans

    cdef unsigned int on_loan(self) except? 0:
        """A bit for each buffer that is lent."""
        cdef Loan loan
        cdef unsigned int bits = 0
        for loan in self.current():
            bits |= 1u << min(loan.first // self.batches.num_rows, <Py_ssize_t>RING)
        return bits & ~(1u << RING)

    cdef Region lend(self, Py_ssize_t first, Py_ssize_t count):
        """Memory like that of the observations, in which the caller may keep those slots; or None, to copy them.

        They are a whole buffer, or a part of the ring.
        """
        cdef Py_ssize_t offset, size
        cdef Loan loan
        if self.pause:
            self.pause -= 1
            return None
        for loan in self.current():  # a partial reset may show rows again, and the caller may write to either batch
            if loan.first < first + count and first < loan.first + loan.count:
                return None
        if first < RING * self.batches.num_rows and (<object>self.on_loan()).bit_count() >= MAX_LOANS:
            return None
        loan = Loan()
        loan.first, loan.count = first, count
        loan.pages = [pages_of(self, leaf, first, count) for leaf in self.leaves if is_lent(leaf, count)]
        if not loan.pages:
            return None
        with cython.critical_section(self):
            mapping = self.mapping
        if mapping is None:
            mapping = new_mapping(self)
        for offset, size in loan.pages:
            if mapping is None or has_diverged(self.pagemap, mapping.data + offset, size):
                # The caller writes to its batches, and a page fault for each page costs more than a copy.
                with cython.critical_section(self):
                    self.mapping, self.pause = None, PAUSE_STEPS
                return None
        cdef Region memory = borrow(mapping)
        loan.memory = weakref.ref(memory)
        with cython.critical_section(self):
            self.mapping, self.loans = mapping, [*self.loans, loan]
        return memory

    cdef bint suits_ring(self, Py_ssize_t count) except -1:
        """Whether a batch of that size would be lent from it."""
        if self.pause or self.batches.geometry.buffers == RING:
            self.pause = max(self.pause - 1, 0)
            return False
        return any([is_lent(leaf, count) for leaf in self.leaves])

    cdef bint reserve_places(self, EnvIds ids) except -1:
        """Let each of `ids` take a place, if the ring has a free one ahead of its head for every environment.

        So the head never passes an anchor or a loan, as long as no environment has two requests for a place at once.
        """
        cdef Py_ssize_t env_id, num_envs = self.batches.num_envs, size = RING_BUFFERS * num_envs
        cdef Py_ssize_t head = load(self.batches.ring_head), used = 0, start = RING * num_envs
        cdef Loan loan
        for env_id in range(num_envs):
            if self.anchors[env_id] >= 0:
                used = max(used, (size + head - self.anchors[env_id]) % size)
        for loan in self.current():
            if loan.first >= start:
                used = max(used, (size + head - (loan.first - start)) % size)
        if used + num_envs >= size:
            return False
        for span in ids.spans[:ids.length]:
            for env_id in range(span.start, span.stop):
                if self.anchors[env_id] < 0:
                    self.anchors[env_id] = head
        return True

    cdef void note_places(self, Py_ssize_t start, Py_ssize_t stop, bint in_ring) noexcept:
        """Those environments have a new last observation. If it is in the ring, their anchor is its place."""
        cdef Py_ssize_t env_id
        for env_id in range(start, stop):
            self.anchors[env_id] = <int32_t>self.batches.ring_places[env_id] if in_ring else -1


cdef tuple pages_of(Loans loans, LeafNode leaf, Py_ssize_t first, Py_ssize_t count):
    cdef Py_ssize_t offset = loans.layout.columns[leaf.index].offset + first * leaf.packed_size
    cdef Py_ssize_t start = offset - offset % PAGE
    return start, round_up(offset + count * leaf.packed_size, PAGE) - start


cdef Region new_mapping(Loans loans):
    try:
        return map_file(loans.file, round_up(loans.layout.nbytes, PAGE), 0, True)
    except OSError:
        return None


cdef bint can_see_writes(Loans loans) except -1:
    """Lending is safe only if the kernel reports a write to a loan, which a sandbox's may not."""
    cdef Region trial = new_mapping(loans)
    if trial is None or has_diverged(loans.pagemap, trial.data, PAGE):
        return False
    touch(<uint32_t*>trial.data)
    return has_diverged(loans.pagemap, trial.data, PAGE)


def _detach_loans():
    """Give each loan its own copy of every page. A forked child would hold it on after we had seen it go."""
    cdef Loans loans
    cdef Loan loan
    cdef Region memory
    cdef Py_ssize_t page
    for loans in filter(None, [reference() for reference in lenders.copy()]):
        for loan in loans.current():
            if (memory := loan.memory()) is not None:
                for offset, size in loan.pages:
                    for page in range(offset, offset + size, PAGE):
                        touch(<uint32_t*>(memory.data + page))
                with cython.critical_section(loans):
                    loans.mapping, loan.is_detached = None, True


at_fork(before=_detach_loans)
