cimport numpy as cnp

from spacecodec._engine cimport Guard


cdef class Relay(Guard):
    cdef readonly cnp.ndarray everyone

    cpdef beneath(self, layer, str name)
    cpdef start_reset(self, method, seed, options)
    cpdef send_reset(self, method, cnp.ndarray env_ids, seed, options)
    cpdef send(self, layer, method, actions, cnp.ndarray env_ids)
    cpdef recv(self, method, batch_size, timeout, env_ids)
    cdef int prepare_step(self, layer, actions, cnp.ndarray env_ids) except -1
    cpdef pass_actions_down(self, layer, actions, cnp.ndarray env_ids)
    cpdef tuple pass_resets_up(self, layer, given)
    cpdef tuple pass_steps_up(self, layer, given, cnp.ndarray env_ids)
    cpdef cnp.ndarray checked_ids(self, env_ids)


cdef cnp.ndarray kinds_of(bytearray row_kinds, cnp.ndarray env_ids)
cdef object new_steps(tuple fields, cnp.ndarray row_kinds)
