"""The results of some environments, for a collector to shape into what its front end returns."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t
from libc.string cimport memcmp, memcpy, memset

from spacecodec._codec.layout cimport read_slots
from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.selection cimport Selection, slot_at
from spacecodec._engine.parent.results cimport LastResults, Sections
from spacecodec._engine.protocol.batches cimport EnvIds, RowFormat, bits_in, column_at, end_of_equal, ids_of
from spacecodec._engine.protocol.requests cimport FINAL_BUFFER, Status
from spacecodec._wire.values cimport (
    Numbers, Reader, Tag, Writer, copy, get_block, get_byte, get_bytes, get_numbers, put, reader, skip_value,
    unpack_value,
)

from spacecodec._engine.parent.merge import merge, objects
from spacecodec._wire.pickling import UnportableError

cnp.import_array()

cdef enum:
    STEADY = -1

cdef struct Entry:
    Py_ssize_t row  # STEADY stands for all the steady rows, and its value is the template's
    Reader value


@cython.final
cdef class SteadyRows:
    """The rows of a batch whose infos lie in the columns of one format."""

    cdef Selection selection  # the environments of all rows
    cdef RowFormat format  # None until one of them is added
    cdef bytearray storage
    cdef char* mask
    cdef Py_ssize_t count
    cdef Writer loaded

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
    """One key of the infos, and where its packed values are, by the order of their rows.

    Where all rows give it the same kind of number or array, its batch is one copy of its column, with the rows that
    came in payloads patched in, and no Python object is made for a value. Any other key is left to `merge`.
    """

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
        get_numbers(&first, &numbers)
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
    """Batches packed infos as Gymnasium does. Their bytes must stay as they are until `build` returns."""

    cdef SteadyRows steady
    cdef tuple unbatched_keys
    cdef list columns
    cdef dict by_key

    def __cinit__(self, SteadyRows steady, tuple unbatched_keys):
        self.steady, self.unbatched_keys, self.columns, self.by_key = steady, unbatched_keys, [], {}

    cdef int add(self, Py_ssize_t row, Reader source) except -1:
        """Add the entries of the packed dict in `source` to a row."""
        cdef Reader entries
        cdef Py_ssize_t position = 0
        get_bytes(&source, 1)
        get_block(&source, &entries)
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


cdef inline Reader next_value(Reader* source) except *:
    cdef Reader value
    value.at = source.at
    skip_value(source)
    value.end = source.at
    return value


cdef inline bint same_bytes(Reader one, Reader other) noexcept:
    return one.end - one.at == other.end - other.at and memcmp(one.at, other.at, one.end - one.at) == 0


class Rejection(Exception):
    """From a collector to the engine: some environments' ids, and the error that their results are."""


cdef Rows new_rows(LastResults results, EnvIds ids, EnvIds fresh, bint is_whole):
    cdef Rows rows = Rows.__new__(Rows)
    rows.results, rows.ids, rows.fresh, rows.is_whole = results, ids, fresh, is_whole
    rows.selection = results.batches.rows_of(ids).select()
    for span in fresh.spans[:fresh.length]:
        rows.statuses |= bits_in(results.statuses, span.start, span.stop)
    return rows


@cython.final
cdef class Rows:
    """It is valid only while the collector runs. After a partial reset, the other environments have no infos.

    For shards, `observations` and `outcomes` have all their rows, while `extras` and `info_list` go by shard.
    """

    cpdef observations(self):
        return self.results.batch(self.ids, self.is_whole)

    cpdef outcomes(self):
        return read_slots(self.results.outcomes, self.results.batches.outcomes, self.selection, True)

    cpdef bytearray kinds(self):
        """The RowKind of each row. Those that a partial reset has left alone have 0."""
        cdef bytearray kinds = bytearray(self.ids.count)
        if self.fresh is self.ids:
            self.selection.gather(kinds, <char*>self.results.row_kinds, 1)
        for env_id in () if self.fresh is self.ids else self.fresh:
            kinds[env_id] = self.results.row_kinds[<Py_ssize_t>env_id]
        return kinds

    cpdef env_ids(self):
        return self.ids.to_array()

    cdef bint has_extras(self) noexcept:
        return self.statuses & Status.HAS_EXTRA

    cpdef dict extras(self):
        """By row, the extra array of each step that has one."""
        cdef Py_ssize_t env_id
        cdef Reader source
        cdef Writer scratch = Writer()
        extras = {}
        for row, env_id in enumerate(self.ids):
            if self.results.statuses[env_id] & Status.HAS_EXTRA:
                source = packed_info(self.results, env_id, scratch)
                skip_value(&source)
                extras[row] = unpack_value(&source)
        return extras

    cpdef dict infos(self, tuple unbatched_keys):
        """One dict of batches and their masks, with each final info's entries ahead of its row's own.

        The values of `unbatched_keys` stay as they are, in an array of objects.
        """
        if not self.statuses & (Status.HAS_FINAL | Status.INFO_IN_PAYLOAD | Status.INFO_IN_COLUMNS):
            return {}
        cdef int format_id = common_format(self.results, self.ids) if self.fresh is self.ids else 0
        return steady_infos(self, format_id, unbatched_keys) if format_id else mixed_infos(self, unbatched_keys)

    def info_list(self):
        """For each row, its info, and its final info or None."""
        cdef Sections sections
        cdef Writer scratch = Writer()
        infos = []
        for env_id in self.fresh:
            sections = self.results.sections(env_id)
            sections.info = packed_info(self.results, env_id, scratch)
            final = None if sections.final_info.at == NULL else unpack_value(&sections.final_info)
            infos.append(({} if sections.info.at == NULL else unpack_value(&sections.info), final))
        return infos

    cpdef list final_observations(self):
        """The row and the final observation of each environment that has one."""
        cdef Py_ssize_t i, env_id
        cdef list finals = []
        for i, env_id in enumerate(self.fresh if self.statuses & Status.HAS_FINAL else ()):
            if self.results.statuses[env_id] & Status.HAS_FINAL:
                finals.append((i if self.fresh is self.ids else env_id, final_observation(self.results, env_id)))
        return finals

    def reject(self, rows, error):
        """End the collection with `error`, as if those rows' environments had raised it."""
        raise Rejection(self.env_ids()[rows].tolist(), error)


cdef dict reading_errors(LastResults results, EnvIds ids):
    """The error for each of `ids` whose last result cannot be read."""
    cdef Rows row
    errors = {}
    for env_id in ids:
        one = ids_of([env_id])
        row = new_rows(results, one, one, False)
        try:
            row.observations(), row.info_list(), row.final_observations()
        except UnportableError as error:
            errors[env_id] = error
    return errors


cdef int common_format(LastResults results, EnvIds ids) noexcept:
    """The format whose columns hold the info of every one of `ids`, or 0."""
    cdef uint8_t format_id = results.info_formats[ids.spans[0].start]
    for span in ids.spans[:ids.length]:
        if results.info_formats[span.start] != format_id:
            return 0
        if end_of_equal(results.info_formats, span.start, span.stop, 1) < span.stop:
            return 0
    return format_id


cdef dict steady_infos(Rows rows, uint8_t format_id, tuple unbatched_keys):
    cdef InfoBatch batch = rows.results.steady_infos
    if batch is None or batch.steady.format.id != format_id or batch.unbatched_keys is not unbatched_keys:
        batch = InfoBatch.__new__(InfoBatch, SteadyRows(), unbatched_keys)
        batch.add_steady(rows.results.batches.info_formats.get(format_id))
        rows.results.steady_infos = batch
    batch.steady.start(rows.selection, True)
    rows.results.info_chooser.observe(rows.ids.count, 0, NULL)
    return batch.build()


cdef dict mixed_infos(Rows rows, tuple unbatched_keys):
    cdef LastResults results = rows.results
    cdef SteadyRows steady = SteadyRows()
    cdef InfoBatch batch = InfoBatch.__new__(InfoBatch, steady, unbatched_keys)
    cdef Sections sections
    cdef Py_ssize_t row = -1, env_id, in_payloads = 0
    cdef uint8_t status, format_id
    cdef Reader unsteady
    cdef Writer packed
    owners = []
    steady.start(rows.selection, False)
    for span in rows.fresh.spans[:rows.fresh.length]:
        for env_id in range(span.start, span.stop):
            row = row + 1 if rows.fresh is rows.ids else env_id
            status, format_id = results.statuses[env_id], results.info_formats[env_id]
            if format_id and steady.format is None:
                batch.add_steady(results.batches.info_formats.get(format_id))
            if format_id and steady.format.id == format_id:
                steady.mask[row], steady.count = True, steady.count + 1
            elif format_id:  # it was asked for before the format changed
                owners.append(packed := Writer())
                batch.add(row, packed_info(results, env_id, packed))
            elif status & Status.HAS_FINAL:
                sections = results.sections(env_id)
                batch.add(row, sections.final_info)
                if status & Status.INFO_IN_PAYLOAD:
                    batch.add(row, sections.info)
            elif status & Status.INFO_IN_PAYLOAD:
                unsteady, in_payloads = results.sections(env_id).info, in_payloads + 1
                batch.add(row, unsteady)
    results.info_chooser.observe(steady.count, in_payloads, &unsteady)
    return batch.build()


cdef object final_observation(LastResults results, Py_ssize_t env_id):
    """The inverse of `ResultWriter.write_final`."""
    cdef Reader rest = results.sections(env_id).final_observation
    cdef list leaves = results.observations.tree.leaves
    if not get_byte(&rest):
        return unpack_value(&rest)
    cdef const char* is_int = get_bytes(&rest, len(leaves))
    cdef list parts = results.value_at(FINAL_BUFFER * results.batches.num_rows + env_id, &rest)
    for i in range(len(leaves)):
        if is_int[i] and type(leaves[i]) is ArrayLeaf and (<ArrayLeaf>leaves[i]).reads_as_scalar:
            parts[i] = int(parts[i])
    return results.observations.tree.root.join(parts)


cdef Reader packed_info(LastResults results, Py_ssize_t env_id, Writer scratch) except *:
    """An environment's info: in its payload, or else loaded from its columns into `scratch`."""
    if not results.info_formats[env_id]:
        return results.sections(env_id).info
    scratch.clear()
    results.batches.info_formats.get(results.info_formats[env_id]).load(env_id, scratch)
    return reader(scratch.data, scratch.size)
