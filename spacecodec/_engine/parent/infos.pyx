"""Packed infos, batched as Gymnasium batches them.

Where all environments give a key the same kind of number or array, its bytes go straight into the batch and no
Python object is made for a value. Any other key is left to `_merge`.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcmp

from spacecodec._wire.stream cimport Reader, copy, take, take_block
from spacecodec._wire.values cimport Numbers, Tag, skip_value, take_numbers, unpack_value

from spacecodec._engine.parent.merge import merge, objects

cnp.import_array()


@cython.final
@cython.no_gc
cdef class Column:
    """One key, and where its packed value is in each row."""

    cdef object key
    cdef Reader packed_key
    cdef Py_ssize_t rows
    cdef Reader* values  # `at` is NULL in a row that lacks the key

    def __dealloc__(self):
        PyMem_Free(self.values)

    cdef object mask(self):
        cdef cnp.npy_intp row, rows = self.rows
        cdef cnp.ndarray mask = cnp.PyArray_EMPTY(1, &rows, cnp.NPY_BOOL, False)
        for row in range(rows):
            mask.data[row] = self.values[row].at != NULL
        return mask

    cdef object batch(self):
        cdef Reader first = self.values[0]
        cdef Py_ssize_t row = 0
        while first.at == NULL:
            row += 1
            first = self.values[row]
        if self.key == "final_obs":
            return objects(self.unpacked(), self.rows)
        if first.at[0] == Tag.DICT and self.all_start_with(first.at, 1):
            return self.nested()
        if first.at[0] <= Tag.ARRAY:
            batch = self.stacked(first)
            if batch is not None:
                return batch
        return merge(self.unpacked(), self.rows)

    cdef bint all_start_with(self, const char* head, Py_ssize_t size) noexcept:
        cdef Py_ssize_t row
        for row in range(self.rows):
            if self.values[row].at != NULL:
                if self.values[row].end - self.values[row].at < size or memcmp(self.values[row].at, head, size):
                    return False
        return True

    cdef object stacked(self, Reader first):
        """The batch, if every value has the type and shape of `first`."""
        cdef const char* head = first.at
        cdef Numbers numbers
        cdef Py_ssize_t row
        take_numbers(&first, &numbers)
        cdef Py_ssize_t head_size = numbers.data - head
        if numbers.tag == Tag.NUMPY_SCALAR and numbers.typenum == cnp.NPY_BOOL:  # not a number, to Gymnasium
            return None
        if not self.all_start_with(head, head_size):
            return None
        numbers.dims[0] = self.rows
        cdef cnp.ndarray batch = cnp.PyArray_ZEROS(numbers.ndim + 1, numbers.dims, numbers.typenum, False)
        for row in range(self.rows):
            if self.values[row].at != NULL:
                copy(batch.data + row * numbers.nbytes, self.values[row].at + head_size, numbers.nbytes)
        return batch

    cdef dict nested(self):
        cdef InfoBatch batch = InfoBatch(self.rows)
        cdef Py_ssize_t row
        for row in range(self.rows):
            if self.values[row].at != NULL:
                batch.add(row, self.values[row])
        return batch.build()

    cdef dict unpacked(self):
        cdef Py_ssize_t row
        cdef Reader source
        values = {}
        for row in range(self.rows):
            source = self.values[row]
            if source.at != NULL:
                values[row] = unpack_value(&source)
        return values


@cython.final
cdef class InfoBatch:
    """It points into the bytes that it is given, which must stay as they are until `build` returns."""

    def __cinit__(self, Py_ssize_t rows):
        self.rows, self.columns, self.by_key = rows, [], {}

    cdef int add(self, Py_ssize_t row, Reader source) except -1:
        """Add the entries of the packed dict in `source` to a row."""
        cdef Reader entries, key
        cdef Column column
        cdef Py_ssize_t position = 0
        take(&source, 1)
        take_block(&source, &entries)
        while entries.at < entries.end:
            key = next_value(&entries)
            column = <Column>self.column_for(key, position)
            column.values[row] = next_value(&entries)
            position += 1
        return 0

    cdef object column_for(self, Reader key, Py_ssize_t guess):
        cdef Column column
        if guess < len(self.columns):  # environments mostly give the same keys in the same order
            column = <Column>self.columns[guess]
            if same_bytes(column.packed_key, key):
                return column
        cdef Reader source = key
        name = unpack_value(&source)
        column = self.by_key.get(name)
        if column is None:
            column = Column.__new__(Column)
            column.key, column.packed_key, column.rows = name, key, self.rows
            column.values = <Reader*>PyMem_Calloc(self.rows, sizeof(Reader))
            if column.values == NULL:
                raise MemoryError
            self.by_key[name] = column
            self.columns.append(column)
        return column

    cdef dict build(self):
        cdef Column column
        infos = {}
        for column in self.columns:
            infos[column.key] = column.batch()
            mask_key = f"_{column.key}"
            if mask_key not in self.by_key:  # an environment's own value wins over a mask of the same name
                infos[mask_key] = column.mask()
        return infos


cdef inline Reader next_value(Reader* source) except *:
    cdef Reader value
    value.at = source.at
    skip_value(source)
    value.end = source.at
    return value


cdef inline bint same_bytes(Reader one, Reader other) noexcept:
    return one.end - one.at == other.end - other.at and memcmp(one.at, other.at, one.end - one.at) == 0
