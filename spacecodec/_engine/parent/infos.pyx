"""Packed infos, batched as Gymnasium batches them.

Where all rows give a key the same kind of number or array, its batch is one copy of its column, with the rows that
came in payloads patched in, and no Python object is made for a value. Any other key is left to `merge`.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcmp, memcpy, memset

from spacecodec._codec.selection cimport Selection, slot_at
from spacecodec._engine.protocol.formats cimport RowFormat, RowFormats, column_at, format_like
from spacecodec._wire.stream cimport Reader, Writer, copy, put, reader, take, take_block
from spacecodec._wire.values cimport Numbers, Tag, skip_value, take_numbers, unpack_value

from spacecodec._engine.parent.merge import merge, objects

cnp.import_array()

cdef enum:
    STEADY = -1

cdef struct Entry:
    Py_ssize_t row  # STEADY stands for all the steady rows, and its value is the template's
    Reader value


@cython.final
cdef class SteadyRows:
    """The rows of a batch whose infos lie in the columns of one format."""

    cdef int start(self, Selection selection, bint are_all) except -1:
        """Begin a batch with all of its rows steady, or with none so far."""
        if self.storage is None or len(self.storage) < selection.count:
            self.storage = bytearray(selection.count)
        self.selection, self.count, self.mask, self.loaded = selection, selection.count * are_all, self.storage, None
        memset(self.mask, are_all, selection.count)
        return 0

    cdef Reader value_in(self, Py_ssize_t row, Reader in_template) except *:
        """What a row has where the template has the value given."""
        cdef const char* template = self.format.template
        if self.loaded is None:
            self.loaded = Writer()
            for each in range(self.selection.count):
                self.format.load(slot_at(self.selection, each), self.loaded)
        cdef const char* start = self.loaded.data + row * len(self.format.template)
        return reader(start + (in_template.at - template), in_template.end - in_template.at)


@cython.final
@cython.no_gc
cdef class Column:
    """One key, and where its packed values are, by the order of their rows."""

    cdef object key
    cdef str mask_key
    cdef Reader packed_key
    cdef SteadyRows steady
    cdef Writer storage
    cdef const Entry* entries
    cdef Py_ssize_t count
    cdef const char* steady_value  # NULL unless the steady rows have the key

    cdef int add(self, Entry entry) except -1:
        put(self.storage, &entry, sizeof(Entry))
        self.entries, self.count = <const Entry*>self.storage.data, self.count + 1
        if entry.row == STEADY:
            self.steady_value = entry.value.at
        return 0

    cdef object mask(self):
        cdef cnp.npy_intp rows = self.steady.selection.count
        cdef cnp.ndarray mask = cnp.PyArray_EMPTY(1, &rows, cnp.NPY_BOOL, False)
        cdef Entry entry
        if self.steady_value == NULL:
            memset(mask.data, 0, rows)
        else:
            memcpy(mask.data, self.steady.mask, rows)
        for entry in self.entries[:self.count]:
            if entry.row != STEADY:
                mask.data[entry.row] = True
        return mask

    cdef object batch(self, tuple unbatched_keys):
        cdef Reader first = self.entries[0].value
        cdef InfoBatch nested
        cdef Entry entry
        if self.key in unbatched_keys:
            return objects(self.unpacked(), self.steady.selection.count)
        if first.at[0] == Tag.DICT and self.all_start_with(first.at, 1):
            nested = InfoBatch.__new__(InfoBatch, self.steady, unbatched_keys)
            for entry in self.entries[:self.count]:
                nested.add(entry.row, entry.value)
            return nested.build()
        batch = self.stacked(first) if first.at[0] <= Tag.ARRAY else None
        return merge(self.unpacked(), self.steady.selection.count) if batch is None else batch

    cdef bint all_start_with(self, const char* head, Py_ssize_t size) noexcept:
        cdef Entry entry
        for entry in self.entries[:self.count]:
            if entry.value.end - entry.value.at < size or memcmp(entry.value.at, head, size):
                return False
        return True

    cdef object stacked(self, Reader first):
        """The batch, if every value has the type and shape of `first`."""
        cdef SteadyRows steady = self.steady
        cdef const char* head = first.at
        cdef Numbers numbers
        cdef Entry entry
        take_numbers(&first, &numbers)
        cdef Py_ssize_t row, head_size = numbers.data - head, size = numbers.nbytes
        if numbers.tag == Tag.NUMPY_SCALAR and numbers.typenum == cnp.NPY_BOOL:  # not a number, to Gymnasium
            return None
        if not self.all_start_with(head, head_size):
            return None
        numbers.dims[0] = steady.selection.count
        cdef cnp.ndarray batch = cnp.PyArray_EMPTY(numbers.ndim + 1, numbers.dims, numbers.typenum, False)
        if self.steady_value == NULL:
            memset(batch.data, 0, numbers.dims[0] * size)
        else:
            offset = self.steady_value + head_size - <const char*>steady.format.template
            steady.selection.gather(batch.data, column_at(steady.format, offset), size)
            for row in range(numbers.dims[0] if steady.count < numbers.dims[0] else 0):
                if not steady.mask[row]:
                    memset(batch.data + row * size, 0, size)
        for entry in self.entries[:self.count]:
            if entry.row != STEADY:
                copy(batch.data + entry.row * size, entry.value.at + head_size, size)
        return batch

    cdef dict unpacked(self):
        cdef Entry entry
        cdef Reader source
        cdef Py_ssize_t row
        values = {}
        for entry in self.entries[:self.count]:
            if entry.row != STEADY:
                values[entry.row] = unpack_value(&entry.value)
                continue
            for row in range(self.steady.selection.count):
                if self.steady.mask[row]:
                    source = self.steady.value_in(row, entry.value)
                    values[row] = unpack_value(&source)
        return values


@cython.final
cdef class InfoBatch:
    """It points into the bytes that it is given, which must stay as they are until `build` returns."""

    def __cinit__(self, SteadyRows steady, tuple unbatched_keys):
        self.steady, self.unbatched_keys, self.columns, self.by_key = steady, unbatched_keys, [], {}

    cdef int add(self, Py_ssize_t row, Reader source) except -1:
        """Add the entries of the packed dict in `source` to a row."""
        cdef Reader entries
        cdef Py_ssize_t position = 0
        take(&source, 1)
        take_block(&source, &entries)
        while entries.at < entries.end:
            column = self.column_for(next_value(&entries), position)
            (<Column>column).add(Entry(row, next_value(&entries)))
            position += 1
        return 0

    cdef int add_steady(self, RowFormat format) except -1:
        """Add the keys of the steady rows. They come in the order of their first rows, so call it at the first."""
        self.steady.format = format
        return self.add(STEADY, reader(format.template, len(format.template)))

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
            column = self.by_key[name] = Column.__new__(Column)
            column.key, column.mask_key, column.packed_key = name, f"_{name}", key
            column.steady, column.storage = self.steady, Writer()
            self.columns.append(column)
        return column

    cdef dict build(self):
        cdef Column column
        infos = {}
        for column in self.columns:
            infos[column.key] = column.batch(self.unbatched_keys)
            if column.mask_key not in self.by_key:  # an environment's own value wins over a mask of the same name
                infos[column.mask_key] = column.mask()
        return infos


@cython.final
cdef class FormatChooser:
    """Chooses the format that workers are to try for their infos.

    It looks at an info whenever those in payloads have outnumbered those in columns by two whole batches. A format is
    defined only once it has been seen twice running, since the room for formats is never given back.
    """

    def __init__(self, RowFormats formats):
        self.formats = formats

    cdef int observe(self, Py_ssize_t in_columns, Py_ssize_t in_payloads, const Reader* example) except -1:
        """`example` is one of the infos in payloads, if there are any."""
        self.misses = max(self.misses + in_payloads - in_columns, 0)
        if in_payloads == 0 or self.misses < 2 * self.formats.rows:
            return 0
        cdef Py_ssize_t size = example.end - example.at
        cdef RowFormat format = self.formats.find(example.at, size)
        if format is None and self.candidate is not None and self.candidate.fits(example.at, size):
            format = self.formats.define(example.at, size)
        self.misses, self.candidate = 0, format_like(example.at[:size]) if size < self.formats.room else None
        if format is not None:
            self.current = format.id
        return 0


cdef inline Reader next_value(Reader* source) except *:
    cdef Reader value
    value.at = source.at
    skip_value(source)
    value.end = source.at
    return value


cdef inline bint same_bytes(Reader one, Reader other) noexcept:
    return one.end - one.at == other.end - other.at and memcmp(one.at, other.at, one.end - one.at) == 0
