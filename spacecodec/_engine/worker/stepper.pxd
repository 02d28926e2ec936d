cimport cython

from spacecodec._codec.node cimport Tree
from spacecodec._wire.stream cimport Reader, Writer
from spacecodec._engine.transport.frames cimport Frames
from spacecodec._engine.protocol.protocol cimport Reply


@cython.final
cdef class Member:
    cdef Py_ssize_t id
    cdef object env_fn
    cdef object env
    cdef bint needs_reset  # its episode is over, in next-step mode
    cdef bint is_fresh  # it replaces a lost environment, and has not been reset
    cdef object seed  # for the first reset of a fresh environment

    cdef object reset(self, dict keywords)


@cython.final
cdef class Stepper:
    cdef list members
    cdef readonly Py_ssize_t first_id
    cdef dict failures
    cdef dict makers  # the id of each environment object, and of the member that made it
    cdef readonly Tree observations
    cdef Tree actions
    cdef public Frames frames
    cdef bint resets_next_step
    cdef bint resets_same_step
    cdef bint batch_infos
    cdef bint is_local
    cdef Writer reply

    cdef int build(self, Member member) except -1
    cdef Py_ssize_t handle_record(self, Reader* records) except -1
    cdef int handle(self, Py_ssize_t env_id, Reader request) except -1
    cdef int step(self, Member member, Reader* request, Reply* head) except -1
    cdef int conclude(self, Member member, object observation, object info, Reply* head) except -1
    cdef int report(self, Member member, object observation, object info, Reply* head) except -1
    cdef int fill_frame(self, Member member, list parts, int frame) except -1
    cdef int pack_info(self, object info) except -1
    cdef int call(self, Member member, Reader* request) except -1
