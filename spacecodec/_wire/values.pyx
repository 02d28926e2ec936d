"""Values that no space describes: infos, actions and the members of custom spaces.

Each comes back with the type that it had. Numbers, arrays, strings and plain containers of them have a tagged
form, and anything else is a pickle or, within one process, the number of a parcel.
"""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from spacecodec._wire.arrays cimport data_of, new_array, new_scalar, scalar_data
from spacecodec._wire.stream cimport (
    Reader, Writer, begin_block, copy, corrupt, end_block, put, put_byte, put_int, put_text, reserve, take,
    take_block, take_byte, take_count, take_rest, take_text,
)

import numpy as np

from spacecodec._wire.parcels import deposit, fetch
from spacecodec._wire.pickling import UnportableError, dumps, loads
from spacecodec._wire.tensors import is_tensor, to_numpy

cnp.import_array()

cdef enum:
    MAX_DEPTH = 200
    MAX_PATH = 8
    TYPENUMS = 24

cdef dict scalar_types = {np.dtype(code).type: np.dtype(code).num for code in "?bBhHiIlLqQefdgFDG"}
cdef list dtypes = [None] * TYPENUMS
cdef Py_ssize_t[TYPENUMS] itemsizes  # 0 for a type that is not a number
cdef object ndarray = np.ndarray

for _type, _typenum in scalar_types.items():
    dtypes[_typenum] = np.dtype(_type)
    itemsizes[_typenum] = np.dtype(_type).itemsize


cdef int pack_value(Writer out, object value) except -1:
    return pack(out, value, False, 0)


cdef int pack_as_numpy(Writer out, object value) except -1:
    """Like `pack_value`, except that tensors become arrays, and dicts of any class become plain ones."""
    return pack(out, value, True, 0)


cdef int pack(Writer out, object value, bint as_numpy, int depth) except -1:
    if pack_atom(out, value):
        return 0
    if depth > MAX_DEPTH:
        raise UnportableError(f"a value contains itself, or is nested more than {MAX_DEPTH} levels deep")
    if type(value) is dict or (as_numpy and isinstance(value, dict)):
        return pack_dict(out, value, as_numpy, depth + 1)
    if (type(value) is tuple or type(value) is list) and all_unpickled(value, as_numpy):
        return pack_items(out, value, as_numpy, depth + 1)
    if as_numpy and is_tensor(value):
        return pack(out, to_numpy(value), False, depth)
    if out.parcels is not None:
        put_byte(out, PARCEL)
        put_int(out, sizeof(int64_t))
        return put_int(out, deposit(value, out.parcels))
    cdef bytes pickled = dumps(value)
    put_byte(out, PICKLE)
    put_int(out, len(pickled))
    return put(out, <const char*>pickled, len(pickled))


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


cdef int pack_dict(Writer out, object value, bint as_numpy, int depth) except -1:
    put_byte(out, DICT)
    cdef Py_ssize_t start = begin_block(out)
    for key, item in value.items():
        pack(out, key, False, depth)
        if not pack_atom(out, item):
            try:
                pack(out, item, as_numpy, depth)
            except UnportableError as error:
                raise under(key, error, depth)
    end_block(out, start)
    return 0


cdef object under(object key, object error, int depth):
    """Put the key in front of the path that an error has so far. A long path is cut short."""
    text = str(error)
    if depth <= MAX_PATH:
        error.args = (f"[{key!r}]{'' if text.startswith('[') else ': '}{text}",)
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


cdef int pack_items(Writer out, object items, bint as_numpy, int depth) except -1:
    put_byte(out, TUPLE if type(items) is tuple else LIST)
    cdef Py_ssize_t start = begin_block(out)
    for item in items:
        pack(out, item, as_numpy, depth)
    end_block(out, start)
    return 0


cdef object unpack_value(Reader* source):
    return unpack(source, 0)


cdef object unpack(Reader* source, int depth):
    cdef Reader block = source[0]
    cdef int tag = take_byte(&block)
    if tag <= ARRAY:
        return unpack_numbers(source)
    take(source, 1)
    if tag == NONE:
        return None
    if tag == TEXT:
        return take_text(source)
    if tag > NONE or depth > MAX_DEPTH:
        corrupt()
    take_block(source, &block)
    if tag == PICKLE:
        return loads(take_rest(&block))
    if tag == PARCEL:
        return fetch(take_count(&block))
    if tag == DICT:
        entries = {}
        while block.at < block.end:
            key = unpack(&block, depth + 1)
            try:
                entries[key] = unpack(&block, depth + 1)
            except UnportableError as error:
                raise under(key, error, depth)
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
    take_numbers(source, &numbers)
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


cdef int take_numbers(Reader* source, Numbers* numbers) except -1:
    cdef const unsigned char* head = <const unsigned char*>take(source, 3)
    cdef Py_ssize_t length
    cdef int axis
    numbers.tag, numbers.typenum, numbers.ndim = head[0], head[1], head[2]
    if numbers.typenum >= TYPENUMS or not itemsizes[numbers.typenum]:
        corrupt()
    if numbers.ndim > (MAX_AXES if numbers.tag == ARRAY else 0):
        corrupt()
    numbers.nbytes = itemsizes[numbers.typenum]
    for axis in range(numbers.ndim):
        length = numbers.dims[axis + 1] = take_count(source)
        if <double>length * numbers.nbytes > 2.0 ** 62:
            corrupt()
        numbers.nbytes *= length
    numbers.data = take(source, numbers.nbytes)
    return 0


cdef int skip_value(Reader* source) except -1:
    cdef Numbers numbers
    cdef Reader block = source[0]
    if take_byte(&block) <= ARRAY:
        return take_numbers(source, &numbers)
    return 0 if take_byte(source) == NONE else take_block(source, &block)
