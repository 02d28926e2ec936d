cimport cython
cimport numpy as cnp

from spacecodec._codec.shapes cimport MAX_NDIM, Shape


@cython.final
cdef class Selection:
    cdef Shape shape  # of the batch that the slots make
    cdef Py_ssize_t count

    # Without index arrays the slots are evenly spaced, and a view can show them.
    cdef bint is_view
    cdef Py_ssize_t first
    cdef cnp.npy_intp strides[MAX_NDIM]

    # The slots in the batch's order, as `runs` runs of `run_length` neighbours. A view has these after `list_runs`.
    cdef Py_ssize_t* starts
    cdef Py_ssize_t runs
    cdef Py_ssize_t run_length

    cdef int list_runs(self) except -1
    cdef void gather(self, char* batch, const char* column, Py_ssize_t size) noexcept
    cdef void scatter(self, char* column, const char* batch, Py_ssize_t size) noexcept


cdef Selection select(object idx, const Shape* within)
cdef Selection select_range(Py_ssize_t first, Py_ssize_t count)
cdef Selection select_listed(Py_ssize_t count)
cdef Py_ssize_t select_one(object idx, const Shape* within) except -1


cdef inline Py_ssize_t slot_at(Selection selection, Py_ssize_t row) noexcept:
    return selection.starts[row // selection.run_length] + row % selection.run_length
