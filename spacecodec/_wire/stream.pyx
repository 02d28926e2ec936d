"""Bytes written and read in sequence. A reader checks every length, so it can be given any bytes."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8

from spacecodec._wire.parcels import Referring
from spacecodec.errors import LayoutError


cdef enum:
    INITIAL_BYTES = 128
    KEPT_BYTES = 1 << 20


@cython.final
@cython.no_gc
cdef class Writer:
    """A growing run of bytes, made to be cleared and used again."""

    def __cinit__(self):
        self.grow(INITIAL_BYTES)

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef int grow(self, Py_ssize_t extra) except -1:
        cdef Py_ssize_t capacity = max(self.size + extra, 2 * self.size)
        cdef char* data = <char*>PyMem_Realloc(self.data, capacity)
        if data == NULL:
            raise MemoryError(f"cannot allocate {capacity} bytes")
        self.data, self.capacity = data, capacity
        return 0

    cdef int clear(self) except -1:
        cdef bint oversized = self.capacity > KEPT_BYTES and self.size < self.capacity // 4
        self.size = 0
        if self.parcels:
            self.parcels = []
        if oversized:  # one huge value must not keep its memory for the rest of the run
            self.grow(INITIAL_BYTES)
        return 0

    cdef int assign(self, const char* data, Py_ssize_t size) except -1:
        self.clear()
        return put(self, data, size)

    cdef bytes to_bytes(self):
        return PyBytes_FromStringAndSize(self.data, self.size)

    cdef object to_payload(self):
        """The bytes, which take over the parcels."""
        if not self.parcels:
            return self.to_bytes()
        payload = Referring(self.to_bytes())
        payload.parcels, self.parcels = self.parcels, []
        return payload


cdef Writer writer(bint takes_parcels):
    cdef Writer out = Writer()
    out.parcels = [] if takes_parcels else None
    return out


cdef int corrupt() except -1:
    raise LayoutError("the buffer is corrupt: a length or a tag in it is out of range")


cdef int put_text(Writer out, object text) except -1:
    cdef Py_ssize_t size
    cdef const char* data
    cdef bytes encoded
    try:
        data = PyUnicode_AsUTF8AndSize(text, &size)
    except UnicodeEncodeError:
        encoded = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass")
        data, size = encoded, len(encoded)
    put_int(out, size)
    return put(out, data, size)


cdef str take_text(Reader* source):
    cdef Reader text
    take_block(source, &text)
    try:
        return PyUnicode_DecodeUTF8(text.at, text.end - text.at, "surrogatepass")
    except UnicodeDecodeError:
        raise LayoutError("the buffer is corrupt: a text in it is not UTF-8") from None


cdef bytes take_rest(Reader* source):
    cdef Py_ssize_t size = source.end - source.at
    return PyBytes_FromStringAndSize(take(source, size), size)
