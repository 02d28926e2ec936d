cimport cython

from spacecodec._codec.selection cimport Selection
from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.protocol.batches cimport EnvIds


@cython.final
cdef class Rows:
    cdef LastResults results
    cdef EnvIds ids
    cdef EnvIds fresh  # those that have just answered: `ids` itself, or some of all after a partial reset
    cdef bint is_whole
    cdef Selection selection
    cdef int statuses  # the bits of all the fresh ones

    cpdef observations(self)
    cpdef outcomes(self)
    cpdef bytearray kinds(self)
    cpdef env_ids(self)
    cdef bint has_extras(self) noexcept
    cpdef dict extras(self)
    cpdef dict infos(self, tuple unbatched_keys)
    cpdef list final_observations(self)


cdef Rows new_rows(LastResults results, EnvIds ids, EnvIds fresh, bint is_whole)
cdef dict reading_errors(LastResults results, EnvIds ids)
