"""Large observations are lent to the caller instead of being copied.

A loan is a copy-on-write mapping, so whatever the caller does to its batch, the buffer keeps the true observations
for a partial reset or a restart. No worker is pointed at a buffer again until its loan is gone.
"""

cimport cython
from libc.stdint cimport uint32_t

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.node cimport LeafNode
from spacecodec._engine.protocol.requests cimport BUFFERS
from spacecodec._os.memory cimport MemoryFile, Region, borrow, map_file, round_up
from spacecodec._os.platform cimport close_handle, has_diverged, open_pagemap, touch

import mmap
import weakref

from spacecodec._os.system import at_fork


cdef enum:
    # Two buffers are never lent: one holds an environment's last observation while the other takes its next.
    MAX_LOANS = BUFFERS - 2
    PAUSE_STEPS = 500

cdef Py_ssize_t PAGE = mmap.ALLOCATIONGRANULARITY
cdef object lenders = weakref.WeakSet()


cdef Loans loans_for(Layout layout, MemoryFile file):
    """For observations at the start of `file`. None where lending cannot pay or work."""
    cdef Py_ssize_t num_envs = layout.header.shape.dims[1]
    cdef LeafNode leaf
    lent = [
        (layout.columns[leaf.index].offset, num_envs * leaf.packed_size)
        for leaf in layout.tree.leaves if is_lent(leaf, num_envs)
    ]
    if file is None or not lent:
        return None
    cdef Loans loans = Loans.__new__(Loans)
    loans.file, loans.size, loans.pagemap = file, round_up(layout.nbytes, PAGE), open_pagemap()
    loans.mappings, loans.loans = [None] * BUFFERS, [None] * BUFFERS
    loans.pages = [[pages_of(offset + buffer * size, size) for offset, size in lent] for buffer in range(BUFFERS)]
    if loans.pagemap < 0 or not loans.can_see_writes():
        return None
    lenders.add(loans)
    return loans


cdef tuple pages_of(Py_ssize_t offset, Py_ssize_t size):
    cdef Py_ssize_t start = offset - offset % PAGE
    return start, round_up(offset + size, PAGE) - start


@cython.final
cdef class Loans:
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
        with cython.critical_section(self):  # any thread may fork, and so settle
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


def _settle_loans():
    """Give each loan its own copy of every page. A forked child would hold it on after we had seen it go."""
    cdef Loans loans
    cdef Region loan
    cdef Py_ssize_t page
    for loans in list(lenders):
        for buffer in range(BUFFERS):
            loan = loans.loan_of(buffer)
            if loan is not None:
                for offset, size in loans.pages[buffer]:
                    for page in range(offset, offset + size, PAGE):
                        touch(<uint32_t*>(loan.data + page))
                with cython.critical_section(loans):
                    if loans.loan_of(buffer) is loan:  # else another thread has settled it, and it is lent anew
                        loans.mappings[buffer] = loans.loans[buffer] = None


at_fork(before=_settle_loans)
