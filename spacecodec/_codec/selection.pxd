cimport cython
cimport numpy as cnp


cdef enum:
    MAX_NDIM = 32  # of any array that the codec makes; NumPy 1 allows no more

cdef struct Shape:
    # The leading axes of a buffer or a batch.
    Py_ssize_t ndim
    cnp.npy_intp dims[MAX_NDIM]


cdef int set_shape(Shape* shape, object lengths) except -1
cdef tuple as_tuple(const Shape* shape)
cdef bint shapes_agree(
    const cnp.npy_intp* one, Py_ssize_t one_ndim, const cnp.npy_intp* other, Py_ssize_t other_ndim) noexcept


cdef inline Py_ssize_t size_from(const Shape* shape, Py_ssize_t axis) noexcept:
    """How many slots the axes from `axis` on span together."""
    cdef Py_ssize_t size = 1
    for axis in range(axis, shape.ndim):
        size *= shape.dims[axis]
    return size


cdef inline Shape* one_axis(Shape* shape, Py_ssize_t length) noexcept:
    shape.ndim, shape.dims[0] = 1, length
    return shape


cdef tuple parse(object idx, Py_ssize_t ndim)
cdef Py_ssize_t named_axes(tuple items) noexcept
cdef bint has_ellipsis(tuple items) noexcept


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
