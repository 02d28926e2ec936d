cimport numpy as cnp

from spacecodec._wire.stream cimport Reader, Writer


cdef enum Tag:
    # Followed by a type number, the number of axes, their lengths and the data.
    PYTHON_NUMBER
    NUMPY_SCALAR
    ARRAY
    # Followed by a block.
    TEXT
    DICT
    LIST
    TUPLE
    PICKLE
    PARCEL
    NONE

cdef enum:
    MAX_AXES = 31  # NumPy 1 allows 32, and a batch adds one

cdef struct Numbers:
    int tag
    int typenum
    int ndim
    cnp.npy_intp dims[MAX_AXES + 1]  # from index 1, so that a batch can put its length first
    Py_ssize_t nbytes
    const char* data


cdef int pack_value(Writer out, object value) except -1
cdef int pack_as_numpy(Writer out, object value) except -1
cdef bint is_plain_array(object value) noexcept
cdef int pack_row(Writer out, cnp.ndarray batch, Py_ssize_t row) except -1
cdef object unpack_value(Reader* source)
cdef int take_numbers(Reader* source, Numbers* numbers) except -1
cdef int skip_value(Reader* source) except -1
