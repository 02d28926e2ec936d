cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy


cdef struct Reader:
    const char* at
    const char* end


@cython.final
@cython.no_gc
cdef class Writer:
    cdef char* data
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity
    cdef list copies  # that its values refer to, or None if it takes pickles instead

    cdef int grow(self, Py_ssize_t extra) except -1
    cdef int clear(self) except -1
    cdef bytes to_bytes(self)
    cdef object to_payload(self)


cdef Writer writer(bint in_one_process)
cdef int corrupt() except -1
cdef int put_text(Writer out, object text) except -1
cdef str get_text(Reader* source)
cdef bytes get_rest(Reader* source)


cdef inline void copy(void* target, const void* source, Py_ssize_t size) noexcept nogil:
    """A memcpy that spares short rows the call: two moves of a fixed size, which may overlap, cover them."""
    if size > 32:
        memcpy(target, source, size)
    elif size >= 16:
        copy_ends(target, source, size, 16)
    elif size >= 8:
        copy_ends(target, source, size, 8)
    elif size >= 4:
        copy_ends(target, source, size, 4)
    elif size >= 2:
        copy_ends(target, source, size, 2)
    elif size:
        memcpy(target, source, 1)


cdef inline void copy_ends(void* target, const void* source, Py_ssize_t size, Py_ssize_t width) noexcept nogil:
    memcpy(target, source, width)
    memcpy(<char*>target + size - width, <const char*>source + size - width, width)


cdef inline char* reserve(Writer out, Py_ssize_t size) except NULL:
    """Append `size` bytes for the caller to fill. The pointer holds until the next append."""
    if size > out.capacity - out.size:
        out.grow(size)
    out.size += size
    return out.data + out.size - size


cdef inline int put(Writer out, const void* data, Py_ssize_t size) except -1:
    copy(reserve(out, size), data, size)
    return 0


cdef inline int put_byte(Writer out, uint8_t value) except -1:
    return put(out, &value, 1)


cdef inline int put_int(Writer out, int64_t value) except -1:
    return put(out, &value, 8)


cdef inline Py_ssize_t begin_block(Writer out) except -1:
    """Start bytes that are preceded by their length. `end_block` takes the result."""
    put_int(out, 0)
    return out.size


cdef inline void end_block(Writer out, Py_ssize_t start) noexcept:
    cdef int64_t size = out.size - start
    memcpy(out.data + start - 8, &size, 8)


cdef inline Reader reader(const char* data, Py_ssize_t size) noexcept:
    cdef Reader result
    result.at = data
    result.end = data + size
    return result


cdef inline const char* get_bytes(Reader* source, Py_ssize_t size) except NULL:
    if size < 0 or size > source.end - source.at:
        corrupt()
    source.at += size
    return source.at - size


cdef inline int get_byte(Reader* source) except -1:
    return <uint8_t>get_bytes(source, 1)[0]


cdef inline Py_ssize_t get_count(Reader* source) except -1:
    cdef int64_t count
    memcpy(&count, get_bytes(source, 8), 8)
    if count < 0:
        corrupt()
    return count


cdef inline int get_block(Reader* source, Reader* block) except -1:
    cdef Py_ssize_t size = get_count(source)
    block[0] = reader(get_bytes(source, size), size)
    return 0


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
    COPY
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


cdef int pack_value(Writer out, object value, bint as_numpy=*) except -1
cdef bint is_plain_array(object value) noexcept
cdef int pack_row(Writer out, cnp.ndarray batch, Py_ssize_t row) except -1
cdef object unpack_value(Reader* source)
cdef int get_numbers(Reader* source, Numbers* numbers) except -1
cdef int skip_value(Reader* source) except -1
