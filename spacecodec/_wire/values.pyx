"""Streams of bytes, and in them the values that no space describes: infos, actions and members of custom spaces.

A reader checks every length, so it can be given any bytes. A value comes back with the type that it had. Numbers,
arrays, strings and plain containers of them have a tagged form. Anything else is a pickle or, within one process, a
reference to a copy.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from spacecodec._wire.arrays cimport data_of, new_array, new_scalar, scalar_data

import numpy as np

from spacecodec._wire.copies import BytesWithCopies, keep_copy, read_copy
from spacecodec._wire.pickling import UnportableError, dumps, loads
from spacecodec._wire.tensors import is_tensor, to_numpy
from spacecodec.errors import LayoutError

cnp.import_array()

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
        if self.copies:
            self.copies = []
        if oversized:  # one huge value must not keep its memory for the rest of the run
            self.grow(INITIAL_BYTES)
        return 0

    cdef bytes to_bytes(self):
        return PyBytes_FromStringAndSize(self.data, self.size)

    cdef object to_payload(self):
        """The bytes, which take over the copies."""
        if not self.copies:
            return self.to_bytes()
        payload = BytesWithCopies(self.to_bytes())
        payload.copies, self.copies = self.copies, []
        return payload


cdef Writer writer(bint in_one_process):
    cdef Writer out = Writer()
    out.copies = [] if in_one_process else None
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


cdef str get_text(Reader* source):
    cdef Reader text
    get_block(source, &text)
    try:
        return PyUnicode_DecodeUTF8(text.at, text.end - text.at, "surrogatepass")
    except UnicodeDecodeError:
        raise LayoutError("the buffer is corrupt: a text in it is not UTF-8") from None


cdef bytes get_rest(Reader* source):
    cdef Py_ssize_t size = source.end - source.at
    return PyBytes_FromStringAndSize(get_bytes(source, size), size)


cdef enum:
    MAX_DEPTH = 200
    MAX_LEAVES = 50_000_000
    UNCOUNTED_BYTES = 16 << 20
    TYPENUMS = 24

cdef struct Whole:
    # The value that is being packed. One list may be in it any number of times, so if it grows large it is counted.
    PyObject* value
    Py_ssize_t counted_at  # the size of the Writer at which that happens

cdef dict scalar_types = {np.dtype(code).type: np.dtype(code).num for code in "?bBhHiIlLqQefdgFDG"}
cdef list dtypes = [None] * TYPENUMS
cdef Py_ssize_t[TYPENUMS] itemsizes  # 0 for a type that is not a number
cdef object ndarray = np.ndarray

for _type, _typenum in scalar_types.items():
    dtypes[_typenum] = np.dtype(_type)
    itemsizes[_typenum] = np.dtype(_type).itemsize


cdef int pack_value(Writer out, object value, bint as_numpy=False) except -1:
    """With `as_numpy`, tensors become arrays, and dicts of any class become plain ones."""
    cdef Whole whole = Whole(<PyObject*>value, out.size + UNCOUNTED_BYTES)
    return pack(out, value, as_numpy, 0, &whole)


cdef int pack(Writer out, object value, bint as_numpy, int depth, Whole* whole) except -1:
    if pack_atom(out, value):
        return 0
    if depth > MAX_DEPTH:
        raise UnportableError(f"a value contains itself, or is nested more than {MAX_DEPTH} levels deep")
    if out.size > whole.counted_at:
        whole.counted_at = PY_SSIZE_T_MAX
        if count_leaves(<object>whole.value, {}, 0) > MAX_LEAVES:
            raise UnportableError(f"a value has too many leaves; the limit is {<object>MAX_LEAVES:,}")
    if type(value) is dict or (as_numpy and isinstance(value, dict)):
        return pack_dict(out, value, as_numpy, depth + 1, whole)
    if (type(value) is tuple or type(value) is list) and all_unpickled(value, as_numpy):
        return pack_items(out, value, as_numpy, depth + 1, whole)
    if as_numpy and is_tensor(value):
        return pack(out, to_numpy(value), False, depth, whole)
    if out.copies is not None:
        put_byte(out, COPY)
        put_int(out, sizeof(int64_t))
        return put_int(out, keep_copy(value, out.copies))
    cdef bytes pickled = dumps(value)
    put_byte(out, PICKLE)
    put_int(out, len(pickled))
    return put(out, <const char*>pickled, len(pickled))


cdef double count_leaves(object value, dict counts, int depth) except -1:
    """It takes no longer than the value has distinct parts."""
    cdef double count = 0
    if depth > MAX_DEPTH or not isinstance(value, (dict, list, tuple)):
        return 1
    key = id(value)
    if key not in counts:
        counts[key] = 1  # it may contain itself
        for member in value.values() if isinstance(value, dict) else value:
            count += count_leaves(member, counts, depth + 1)
        counts[key] = max(count, 1)
    return counts[key]


cdef bint pack_atom(Writer out, object value) except -1:
    """Pack `value` and return True if it is a number, an array of numbers, a string or None."""
    cdef double real
    cdef int64_t whole
    cdef int overflow
    cdef char flag
    cdef cnp.ndarray array
    if type(value) is str:
        put_byte(out, TEXT)
        put_text(out, value)
    elif type(value) is float:
        real = value
        put_numbers(out, PYTHON_NUMBER, cnp.NPY_FLOAT64, 0, NULL, &real)
    elif type(value) is bool:
        flag = value is True
        put_numbers(out, PYTHON_NUMBER, cnp.NPY_BOOL, 0, NULL, &flag)
    elif type(value) is int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return False
        put_numbers(out, PYTHON_NUMBER, cnp.NPY_INT64, 0, NULL, &whole)
    elif is_plain_array(value):
        array = value if cnp.PyArray_IS_C_CONTIGUOUS(value) else cnp.PyArray_NewCopy(value, cnp.NPY_CORDER)
        put_numbers(out, ARRAY, cnp.PyArray_TYPE(array), array.ndim, array.shape, array.data)
    elif value is None:
        put_byte(out, NONE)
    else:
        typenum = scalar_types.get(type(value))
        if typenum is None:
            return False
        put_numbers(out, NUMPY_SCALAR, typenum, 0, NULL, scalar_data(value))
    return True


cdef bint is_plain_array(object value) noexcept:
    if type(value) is not ndarray:
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef int typenum = cnp.PyArray_TYPE(array)
    if not 0 <= typenum < TYPENUMS:  # a dtype made with NumPy 2's interface has the number -1
        return False
    return itemsizes[typenum] and cnp.PyArray_ISNOTSWAPPED(array) and array.ndim <= MAX_AXES


cdef int put_numbers(Writer out, Tag tag, int typenum, int ndim, const cnp.npy_intp* dims, const void* data) except -1:
    cdef char* head = reserve(out, 3)
    cdef Py_ssize_t nbytes = itemsizes[typenum]
    cdef int axis
    head[0], head[1], head[2] = tag, typenum, ndim
    for axis in range(ndim):
        put_int(out, dims[axis])
        nbytes *= dims[axis]
    memcpy(reserve(out, nbytes), data, nbytes)
    return 0


cdef int pack_row(Writer out, cnp.ndarray batch, Py_ssize_t row) except -1:
    """Pack `batch[row]` without making it. `batch` is a plain, C-contiguous array with at least one axis."""
    cdef int typenum = cnp.PyArray_TYPE(batch), axis
    cdef Py_ssize_t nbytes = itemsizes[typenum]
    for axis in range(1, batch.ndim):
        nbytes *= batch.shape[axis]
    cdef Tag tag = ARRAY if batch.ndim > 1 else NUMPY_SCALAR
    return put_numbers(out, tag, typenum, batch.ndim - 1, batch.shape + 1, batch.data + row * nbytes)


cdef int pack_dict(Writer out, object value, bint as_numpy, int depth, Whole* whole) except -1:
    put_byte(out, DICT)
    cdef Py_ssize_t start = begin_block(out)
    for key, item in value.items():
        pack(out, key, False, depth, whole)
        if not pack_atom(out, item):
            try:
                pack(out, item, as_numpy, depth, whole)
            except UnportableError as error:
                raise under(key, error)
    end_block(out, start)
    return 0


cdef object under(object key, object error):
    error.path = (f"[{key!r}]", *error.path)
    return error


cdef bint all_unpickled(object items, bint as_numpy) except -1:
    """Whether no item needs a pickle of its own. If one does, a single pickle of them all is faster."""
    for item in items:
        if not (
            type(item) in (float, int, bool, str, dict, tuple, list) or item is None or is_plain_array(item)
            or type(item) in scalar_types or (as_numpy and is_tensor(item))
        ):
            return False
    return True


cdef int pack_items(Writer out, object items, bint as_numpy, int depth, Whole* whole) except -1:
    put_byte(out, TUPLE if type(items) is tuple else LIST)
    cdef Py_ssize_t start = begin_block(out)
    for item in items:
        pack(out, item, as_numpy, depth, whole)
    end_block(out, start)
    return 0


cdef object unpack_value(Reader* source):
    return unpack(source, 0)


cdef object unpack(Reader* source, int depth):
    cdef Reader block = source[0]
    cdef int tag = get_byte(&block)
    if tag <= ARRAY:
        return unpack_numbers(source)
    get_bytes(source, 1)
    if tag == NONE:
        return None
    if tag == TEXT:
        return get_text(source)
    if tag > NONE or depth > MAX_DEPTH:
        corrupt()
    get_block(source, &block)
    if tag == PICKLE:
        return loads(get_rest(&block))
    if tag == COPY:
        return read_copy(get_count(&block))
    if tag == DICT:
        entries = {}
        while block.at < block.end:
            key = unpack(&block, depth + 1)
            try:
                entries[key] = unpack(&block, depth + 1)
            except UnportableError as error:
                raise under(key, error)
        return entries
    items = []
    while block.at < block.end:
        items.append(unpack(&block, depth + 1))
    return items if tag == LIST else tuple(items)


cdef object unpack_numbers(Reader* source):
    cdef Numbers numbers
    cdef long double[2] aligned
    cdef double real
    cdef int64_t whole
    get_numbers(source, &numbers)
    if numbers.tag == ARRAY:
        array = new_array(<cnp.dtype>dtypes[numbers.typenum], numbers.ndim, numbers.dims + 1)
        copy(data_of(array), numbers.data, numbers.nbytes)
        return array
    if numbers.tag == PYTHON_NUMBER:
        if numbers.typenum == cnp.NPY_FLOAT64:
            memcpy(&real, numbers.data, 8)
            return real
        if numbers.typenum == cnp.NPY_INT64:
            memcpy(&whole, numbers.data, 8)
            return whole
        return numbers.data[0] != 0
    memcpy(aligned, numbers.data, numbers.nbytes)
    return new_scalar(aligned, <cnp.dtype>dtypes[numbers.typenum], NULL)


cdef int get_numbers(Reader* source, Numbers* numbers) except -1:
    cdef const unsigned char* head = <const unsigned char*>get_bytes(source, 3)
    cdef Py_ssize_t length
    cdef int axis
    numbers.tag, numbers.typenum, numbers.ndim = head[0], head[1], head[2]
    if numbers.typenum >= TYPENUMS or not itemsizes[numbers.typenum]:
        corrupt()
    if numbers.ndim > (MAX_AXES if numbers.tag == ARRAY else 0):
        corrupt()
    numbers.nbytes = itemsizes[numbers.typenum]
    for axis in range(numbers.ndim):
        length = numbers.dims[axis + 1] = get_count(source)
        if <double>length * numbers.nbytes > 2.0 ** 62:
            corrupt()
        numbers.nbytes *= length
    numbers.data = get_bytes(source, numbers.nbytes)
    return 0


cdef int skip_value(Reader* source) except -1:
    cdef Numbers numbers
    cdef Reader block = source[0]
    if get_byte(&block) <= ARRAY:
        return get_numbers(source, &numbers)
    return 0 if get_byte(source) == NONE else get_block(source, &block)
