cimport numpy as cnp

from spacecodec._engine cimport Guard


cdef class Relay(Guard):
    cdef readonly cnp.ndarray everyone

    cpdef inner(self, layer, str name)
    cpdef start_reset(self, method, seed, options)
    cpdef send_reset(self, method, cnp.ndarray env_ids, seed, options)
    cpdef send(self, layer, method, actions, cnp.ndarray env_ids)
    cpdef recv(self, method, batch_size, timeout, env_ids)
    cpdef actions(self, layer, actions, cnp.ndarray env_ids)
    cpdef tuple resets(self, layer, given)
    cpdef tuple steps(self, layer, given, cnp.ndarray env_ids)
    cpdef cnp.ndarray checked(self, env_ids)


cdef cnp.ndarray kinds_of(bytearray row_kinds, cnp.ndarray env_ids)
cdef object new_steps(tuple fields, cnp.ndarray row_kinds)
