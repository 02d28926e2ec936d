"""Columns for what no space describes: actions, which keep the dtype that they came in, and infos.

Values of one format pack to the same bytes but for their numbers. The format is one such packed value, the template,
and each number or array in it is a field with a column of its own. Loading a row gives back the very bytes that were
stored, so nothing depends on whether a value crossed in columns or in a payload.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcmp, memcpy

from spacecodec._wire.stream cimport Reader, Writer, copy, put, reader, reserve, take, take_block
from spacecodec._wire.values cimport Numbers, Tag, skip_value, take_numbers


cdef enum:
    MAX_FORMATS = 32


@cython.final
cdef class RowFormat:
    cdef bint fits(self, const char* packed, Py_ssize_t size) noexcept:
        cdef const char* template = self.template
        cdef Py_ssize_t i, start = 0
        if size != len(self.template):
            return False
        for i in range(self.count):
            if memcmp(packed + start, template + start, self.fields[i].offset - start):
                return False
            start = self.fields[i].offset + self.fields[i].size
        return memcmp(packed + start, template + start, size - start) == 0

    cdef void store(self, Py_ssize_t row, const char* packed) noexcept:
        cdef Field field
        for field in self.fields[:self.count]:
            copy(column_at(self, field.offset) + row * field.size, packed + field.offset, field.size)

    cdef int load(self, Py_ssize_t row, Writer out) except -1:
        cdef const char* template = self.template
        cdef char* packed = reserve(out, len(self.template))
        cdef Py_ssize_t start = 0
        cdef Field field
        for field in self.fields[:self.count]:
            copy(packed + start, template + start, field.offset - start)
            copy(packed + field.offset, column_at(self, field.offset) + row * field.size, field.size)
            start = field.offset + field.size
        memcpy(packed + start, template + start, len(self.template) - start)
        return 0


cdef RowFormat format_like(bytes template):
    """The format of some packed values, without columns."""
    cdef RowFormat format = RowFormat.__new__(RowFormat)
    format.template, format.storage = template, Writer()
    find_fields(reader(template, len(template)), False, template, format.storage)
    format.fields, format.count = <const Field*>format.storage.data, format.storage.size // sizeof(Field)
    return format


cdef int find_fields(Reader values, bint has_keys, const char* start, Writer fields) except -1:
    cdef Numbers numbers
    cdef Reader members
    cdef Field field
    while values.at < values.end:
        if has_keys:
            skip_value(&values)
        tag = <Tag>values.at[0]
        if tag <= Tag.ARRAY:
            take_numbers(&values, &numbers)
            field = Field(numbers.data - start, numbers.nbytes)
            put(fields, &field, sizeof(Field))
        elif tag == Tag.DICT or tag == Tag.LIST or tag == Tag.TUPLE:
            take(&values, 1)
            take_block(&values, &members)
            find_fields(members, tag == Tag.DICT, start, fields)
        else:
            skip_value(&values)
    return 0


@cython.final
cdef class RowFormats:
    """The formats that the parent has defined, in `room * (1 + rows)` bytes: their templates, then their columns.

    None is ever dropped, so requests in flight need not be waited for. Once the room is used up, values of any other
    format go in payloads.
    """

    cdef RowFormat get(self, uint8_t id):
        """In a worker, a format that it has not met yet is read from the templates."""
        cdef Reader rest, template
        while id >= len(self.known):
            rest = reader(self.templates + self.used, self.room - self.used)
            take_block(&rest, &template)
            format = format_like(template.at[:template.end - template.at])
            format.id, format.rows = len(self.known), self.rows
            format.columns = self.templates + self.room + self.used * self.rows
            self.known.append(format)
            self.used = template.end - self.templates
        return <RowFormat>self.known[id]

    cdef RowFormat find(self, const char* packed, Py_ssize_t size):
        cdef Py_ssize_t id
        for id in range(1, len(self.known)):
            if (<RowFormat>self.known[id]).fits(packed, size):
                return <RowFormat>self.known[id]
        return None

    cdef RowFormat define(self, const char* packed, Py_ssize_t size):
        """A new format like `packed`, or None if there is no room for it."""
        cdef int64_t length = size
        if self.used + 8 + size > self.room or len(self.known) > MAX_FORMATS:
            return None
        memcpy(self.templates + self.used, &length, 8)
        memcpy(self.templates + self.used + 8, packed, size)
        return self.get(len(self.known))


cdef RowFormats formats_at(char* memory, Py_ssize_t room, Py_ssize_t rows):
    cdef RowFormats formats = RowFormats.__new__(RowFormats)
    formats.known, formats.templates, formats.room, formats.rows = [None], memory, room, rows
    return formats
