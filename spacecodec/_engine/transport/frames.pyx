"""Frames: whole batches in shared memory, which workers write large observations straight into.

A finished frame is lent to the caller instead of being copied. The loan is a copy-on-write mapping, so whatever the
caller does to its batch, the frame keeps the true observations for a partial reset or a restart. No worker is
pointed at a frame again until its loan is gone.
"""

cimport cython
from libc.stdint cimport uint32_t
from posix.unistd cimport close

from spacecodec._codec.layout cimport Layout
from spacecodec._os.memory cimport Region, borrow, map_file, round_up
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._os.platform cimport has_diverged, touch

import mmap
import os
import weakref

from spacecodec._os.platform import open_pagemap


cdef enum:
    # Two frames are never lent: one holds an environment's last observation while the other takes its next.
    MAX_LOANS = FRAMES - 2
    # Below these sizes, copying is faster than keeping frames and than lending one.
    MIN_ROW_BYTES = 4096
    MIN_LOAN_BYTES = 1 << 18
    PAUSE_STEPS = 500

cdef Py_ssize_t PAGE = mmap.ALLOCATIONGRANULARITY
cdef object lenders = weakref.WeakSet()


def wants_frames(Tree tree):
    return tree.array_bytes >= MIN_ROW_BYTES


@cython.final
cdef class Frames:
    def __cinit__(self):
        self.pagemap = -1

    def __init__(self, Tree tree not None, Py_ssize_t num_envs):
        self.layout = Layout(tree, num_envs, 0)
        self.frame_bytes = round_up(self.layout.nbytes, PAGE)
        self.nbytes = FRAMES * self.frame_bytes
        self.mappings, self.loans = [None] * FRAMES, [None] * FRAMES

    def __dealloc__(self):
        if self.pagemap >= 0:
            close(self.pagemap)

    def attach(self, Region region not None, Py_ssize_t start, int fd=-1):
        """Use `region` from `start`. Lending needs `fd`, the file that the region maps, and does not own it."""
        self.region, self.start, self.fd = region, start, fd
        if fd >= 0 and self.frame_bytes >= MIN_LOAN_BYTES:
            self.pagemap = open_pagemap()
            if self.pagemap >= 0 and not self.can_see_writes():
                close(self.pagemap)
                self.pagemap = -1
            lenders.add(self)

    cdef char* row(self, int frame, LeafNode leaf, Py_ssize_t env_id) noexcept:
        return (
            self.region.data + self.start + frame * self.frame_bytes
            + self.layout.columns[leaf.index].offset + env_id * leaf.packed_size
        )

    cdef unsigned int on_loan(self) except? 0:
        """A bit for each frame that something still refers to."""
        cdef int frame
        cdef unsigned int bits = 0
        for frame in range(FRAMES):
            if self.loans[frame] is not None and self.loans[frame]() is not None:
                bits |= 1u << frame
        return bits

    cdef Region lend(self, int frame):
        """The frame for the caller to keep, or None if it should be copied."""
        if self.pagemap < 0:
            return None
        if self.pause:
            self.pause -= 1
            return None
        cdef unsigned int lent = self.on_loan()
        if lent & (1u << frame) or (<object>lent).bit_count() >= MAX_LOANS:
            return None
        cdef Region mapping = self.mappings[frame] or self.map_frame(frame)
        if mapping is None or has_diverged(self.pagemap, mapping.data, mapping.size):
            # The caller writes to its batches, and a page fault for each page costs more than a copy.
            self.mappings, self.pause = [None] * FRAMES, PAUSE_STEPS
            return None
        cdef Region loan = borrow(mapping)
        self.mappings[frame], self.loans[frame] = mapping, weakref.ref(loan)
        return loan

    cdef Region map_frame(self, int frame):
        try:
            return map_file(self.fd, self.frame_bytes, self.start + frame * self.frame_bytes, True)
        except OSError:
            return None

    cdef bint can_see_writes(self) except -1:
        """Lending is safe only if the kernel reports a write to a loan, which a sandbox's may not."""
        cdef Region trial = self.map_frame(0)
        if trial is None or has_diverged(self.pagemap, trial.data, PAGE):
            return False
        touch(<uint32_t*>trial.data)
        return has_diverged(self.pagemap, trial.data, PAGE)


def _settle_loans():
    """Give each loan its own copy of every page. A forked child would hold it on after we had seen it go."""
    cdef Frames frames
    cdef Region loan
    cdef Py_ssize_t page
    for frames in list(lenders):
        for frame in range(FRAMES):
            loan = frames.loans[frame] and frames.loans[frame]()
            if loan is not None:
                for page in range(loan.size // PAGE):
                    touch(<uint32_t*>(loan.data + page * PAGE))
                frames.mappings[frame] = frames.loans[frame] = None


os.register_at_fork(before=_settle_loans)
