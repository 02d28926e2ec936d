"""The batches that requests and results lie in, and lists of their rows. A shard has several, any other one.

The parent and each worker have their own Batches. Over shared memory they are the same bytes; otherwise each has
private memory, and the transport copies the rows that a request or a reply is about.

No space describes infos, or actions, which keep the dtype that they came in. Their columns are those of a RowFormat.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint32_t, uint8_t
from libc.string cimport memcmp, memcpy

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport Selection, select_listed, select_range
from spacecodec._engine.protocol.requests cimport RING, RING_BUFFERS, Status
from spacecodec._os.platform cimport SC_HAS_PAGEMAP, Region, borrow, load as load_word, round_up, swap_if
from spacecodec._wire.arrays cimport cast, data_of, new_array
from spacecodec._wire.values cimport (
    Numbers, Reader, Tag, Writer, copy, get_block, get_bytes, get_numbers, put, reader, reserve, skip_value,
)

import operator
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from spacecodec._codec.messages import show
from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._wire.tensors import is_tensor, to_numpy

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)
cdef tuple BOOLEANS = (bool, np.bool_)


@cython.final
@cython.freelist(8)
cdef class EnvIds:
    """The ids of some environments, in order, as spans of neighbours. A lock step is one span. No id repeats."""

    def __cinit__(self):
        self.spans, self.capacity = self.few, FEW_SPANS

    def __dealloc__(self):
        if self.capacity > FEW_SPANS:
            PyMem_Free(self.spans)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(self.to_array().tolist())

    cdef int append(self, Py_ssize_t start, Py_ssize_t stop) except -1:
        if self.length and self.spans[self.length - 1].stop == start:
            self.spans[self.length - 1].stop = stop
        elif start < stop:
            if self.length == self.capacity:
                grow(self)
            self.spans[self.length], self.length = Span(start, stop), self.length + 1
        self.count += stop - start
        return 0

    cdef int extend(self, EnvIds others) except -1:
        for span in others.spans[:others.length]:
            self.append(span.start, span.stop)
        return 0

    cdef void clear(self) noexcept:
        self.length = self.count = 0

    cdef EnvIds head(self, Py_ssize_t count):
        cdef EnvIds ids = EnvIds.__new__(EnvIds)
        for span in self.spans[:self.length]:
            if ids.count < count:
                ids.append(span.start, min(span.stop, span.start + count - ids.count))
        return ids

    cdef Selection select(self):
        """The slots of these numbers."""
        if self.length <= 1:
            return select_range(self.spans[0].start if self.length else 0, self.count)
        cdef Selection selection = select_listed(self.count)
        write_ids(self, selection.starts)
        return selection

    cdef object to_array(self):
        cdef cnp.npy_intp count = self.count
        array = new_array(INT64, 1, &count)
        write_ids(self, <Py_ssize_t*>data_of(array))
        return array


cdef int grow(EnvIds ids) except -1:
    cdef Span* larger = <Span*>PyMem_Malloc(4 * ids.capacity * sizeof(Span))
    if larger == NULL:
        raise MemoryError
    memcpy(larger, ids.spans, ids.length * sizeof(Span))
    if ids.capacity > FEW_SPANS:
        PyMem_Free(ids.spans)
    ids.spans, ids.capacity = larger, 4 * ids.capacity
    return 0


cdef void write_ids(EnvIds ids, Py_ssize_t* out) noexcept:
    for span in ids.spans[:ids.length]:
        for env_id in range(span.start, span.stop):
            out[0], out = env_id, out + 1


cpdef EnvIds ids_of(object items):
    """For integers that are known to be right."""
    cdef EnvIds ids = EnvIds.__new__(EnvIds)
    cdef Py_ssize_t env_id
    for env_id in items:
        ids.append(env_id, env_id + 1)
    return ids


def check_ids(given, Py_ssize_t num_envs):
    """The caller's `env_ids`, where None means all."""
    cdef EnvIds ids = EnvIds.__new__(EnvIds)
    cdef int64_t env_id
    if given is None:
        ids.append(0, num_envs)
        return ids
    if type(given) is range and given.step == 1 and 0 <= given.start <= given.stop <= num_envs:
        ids.append(given.start, given.stop)
        return ids
    if cnp.PyArray_Check(given) and cnp.PyArray_ISSIGNED(given) and cnp.PyArray_NDIM(given) == 1:
        array = cast(given, INT64)
    else:
        items = given.tolist() if cnp.PyArray_Check(given) else given
        if not isinstance(items, Iterable):
            raise TypeError(f"`env_ids` must be a sequence of integers, got {show(given)}")
        given = [item if type(item) is int else as_id(item) for item in items]
        array = np.array([item if 0 <= item < num_envs else -1 for item in given], INT64)
    cdef bytearray seen = bytearray(num_envs)
    for env_id in (<int64_t*>data_of(array))[:len(array)]:
        if not 0 <= env_id < num_envs:
            raise ValueError(f"`env_ids` must be in the range 0 to {num_envs - 1}, got {show([*map(int, given)])}")
        if (<char*>seen)[env_id]:
            raise ValueError(f"`env_ids` has a repeated id: {show([*map(int, given)])}")
        (<char*>seen)[env_id] = True
        ids.append(env_id, env_id + 1)
    return ids


cdef object as_id(object item):
    if is_tensor(item):  # one boolean of torch's would pass for an integer
        item = to_numpy(item).squeeze().tolist()
    elif cnp.PyArray_Check(item):
        item = item.tolist()
    if isinstance(item, BOOLEANS) or not hasattr(item, "__index__"):
        raise TypeError(f"`env_ids` must be integers, got {show(item)}. For a mask, pass np.flatnonzero(mask).")
    return operator.index(item)


cdef enum:
    MAX_FORMATS = 32


@cython.final
cdef class RowFormat:
    """Values of one format pack to the same bytes but for their numbers.

    The format is one such packed value, the template, and each number or array in it is a field with a column of its
    own. Loading a row gives back the very bytes that were stored, so nothing depends on whether a value crossed in
    columns or in a payload.
    """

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

    cdef list batches(self, Span rows):
        """Some rows of each column as a new array, for a format that is only numbers."""
        cdef Reader template = reader(self.template, len(self.template))
        cdef Numbers numbers
        cdef list arrays = []
        for field in self.fields[:self.count]:
            get_numbers(&template, &numbers)
            numbers.dims[0] = rows.stop - rows.start
            arrays.append(array := cnp.PyArray_EMPTY(numbers.ndim + 1, numbers.dims, numbers.typenum, False))
            copy(data_of(array), column_at(self, field.offset) + rows.start * field.size, numbers.dims[0] * field.size)
        return arrays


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
            get_numbers(&values, &numbers)
            field = Field(numbers.data - start, numbers.nbytes)
            put(fields, &field, sizeof(Field))
        elif tag == Tag.DICT or tag == Tag.LIST or tag == Tag.TUPLE:
            get_bytes(&values, 1)
            get_block(&values, &members)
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
            get_block(&rest, &template)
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


cdef enum:
    LINE = 128
    # Room for one environment. What does not fit takes a slower way.
    INFO_BYTES = 48 << 10
    CALL_BYTES = 8 << 10
    RAGGED_BYTES = 1 << 20
    ROW_BYTES = 1 << 10  # more, for each further row of a shard


cdef Layout observation_layout(Tree tree, Batches batches):
    return Layout(tree, (batches.geometry.buffers, batches.num_rows), 0)


cdef Layout outcome_layout(Tree tree, Py_ssize_t num_rows):
    return Layout(tree, num_rows, 0)


def plan(setup, list env_ranges):
    """The Geometry for the trees of a Setup."""
    cdef Py_ssize_t num_envs = sum(map(len, env_ranges))
    num_rows, most_rows = (sum(map(len, setup.shards)), max(map(len, setup.shards))) if setup.shards else (num_envs, 1)
    is_large = any([is_lent(leaf, num_rows) for leaf in setup.observations.leaves])
    buffers = RING + (RING_BUFFERS if SC_HAS_PAGEMAP and is_large and not setup.shards else 0)
    cdef Layout observations = Layout(setup.observations, (buffers, num_rows), 0)
    cdef Layout outcomes = outcome_layout(setup.outcomes, num_rows)
    # An action may come with eight bytes an element, whatever its space says, and has a tag and a shape.
    action_bytes = sum([
        leaf.packed_size // leaf.dtype.itemsize * 8 + 3 + 8 * len(leaf.shape)
        for leaf in setup.actions.leaves if (<LeafNode>leaf).is_array
    ])
    action_room, row_room = 4 * (action_bytes + 64), ROW_BYTES + setup.observations.array_bytes  # a final one
    sizes = observations.nbytes, outcomes.nbytes, action_room * (1 + num_rows), INFO_BYTES * (1 + num_envs)
    sizes += 8 * num_envs, 8 * num_envs, LINE + 4 * num_envs, num_rows, num_envs
    return Geometry(
        env_ranges=env_ranges,
        shards=setup.shards,
        buffers=buffers,
        ends=tuple(accumulate([round_up(size, LINE) for size in sizes])),
        observation_columns=columns_of(observations),
        outcome_columns=columns_of(outcomes),
        action_room=action_room,
        request_room=CALL_BYTES + most_rows * action_bytes + ragged_room(setup.actions),
        reply_room=INFO_BYTES + (most_rows - 1) * row_room + 2 * ragged_room(setup.observations),
    )


cdef list columns_of(Layout layout):
    cdef LeafNode leaf
    return [(layout.columns[leaf.index].offset, leaf.packed_size) for leaf in layout.tree.leaves if leaf.is_array]


cdef object ragged_room(Tree tree):
    sizes = [leaf.packed_size for leaf in tree.leaves if not (<LeafNode>leaf).is_array]
    return sum([RAGGED_BYTES if size < 0 else size for size in sizes])


@cython.final
cdef class Batches:
    def __init__(self, geometry, Region memory not None):
        cdef Py_ssize_t outcomes, actions, infos, times, seconds, ring, kinds, statuses
        outcomes, actions, infos, times, seconds, ring, kinds, statuses, _ = geometry.ends
        self.geometry, self.memory, self.num_envs = geometry, memory, sum(map(len, geometry.env_ranges))
        self.row_starts = geometry.shards and [0, *[shard.stop for shard in geometry.shards]]
        self.num_rows = row_span(self, 0, self.num_envs).stop
        self.observations = borrow(memoryview(memory)[:outcomes])
        self.outcomes = borrow(memoryview(memory)[outcomes:actions])
        self.action_formats = formats_at(memory.data + actions, geometry.action_room, self.num_rows)
        self.info_formats = formats_at(memory.data + infos, INFO_BYTES, self.num_envs)
        self.finish_times, self.step_seconds = <double*>(memory.data + times), <double*>(memory.data + seconds)
        self.ring_head, self.ring_places = <uint32_t*>(memory.data + ring), <uint32_t*>(memory.data + ring + LINE)
        self.row_kinds, self.statuses = <uint8_t*>(memory.data + kinds), <uint8_t*>(memory.data + statuses)
        self.request_payloads, self.reply_payloads = [None] * self.num_envs, [None] * self.num_envs

    cdef object pop_reply(self, Py_ssize_t env_id):
        """The payload of an environment's reply, or None. It must not stay, as a traceback holds on to frames."""
        payload, self.reply_payloads[env_id] = self.reply_payloads[env_id], None
        return payload if self.statuses[env_id] & Status.HAS_PAYLOAD else None

    cdef Py_ssize_t take_place(self, Py_ssize_t env_id) noexcept:
        """The next slot of the ring, for an environment's observation. The parent has seen to it that it is free."""
        cdef uint32_t place = load_word(self.ring_head)
        while not swap_if(self.ring_head, place, (place + 1) % (RING_BUFFERS * self.num_rows)):
            place = load_word(self.ring_head)
        self.ring_places[env_id] = place
        return RING * self.num_rows + place

    cdef EnvIds rows_of(self, EnvIds ids):
        if self.row_starts is None:
            return ids
        cdef EnvIds rows = EnvIds.__new__(EnvIds)
        for span in ids.spans[:ids.length]:
            span = row_span(self, span.start, span.stop)
            rows.append(span.start, span.stop)
        return rows

    cdef EnvIds owners_of(self, EnvIds rows):
        """The inverse, for the caller's ids, where None means all."""
        if self.row_starts is None or rows is None:
            return rows
        cdef EnvIds ids = EnvIds.__new__(EnvIds)
        for span in rows.spans[:rows.length]:
            ids.append(shard_from(self.row_starts, span.start), shard_from(self.row_starts, span.stop))
        return ids


cdef Py_ssize_t shard_from(list starts, Py_ssize_t row) except -1:
    cdef Py_ssize_t shard = bisect_right(starts, row) - 1
    if starts[shard] != row:
        whole = range(starts[shard], starts[shard + 1])
        raise ValueError(f"`env_ids` split shard {shard}, whose environments go together and in order: {whole}")
    return shard
