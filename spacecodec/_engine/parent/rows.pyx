"""The results of some environments, for a collector to shape into what its front end returns."""

cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.slots cimport read_slots
from spacecodec._engine.parent.infos cimport InfoBatch, SteadyRows
from spacecodec._engine.parent.results cimport LastResults, Sections
from spacecodec._engine.protocol.ids cimport EnvIds, alike, bits_in, ids_of
from spacecodec._engine.protocol.requests cimport FINAL_BUFFER, Status
from spacecodec._wire.stream cimport Reader, Writer, reader, take, take_byte
from spacecodec._wire.values cimport unpack_value

from spacecodec._wire.pickling import UnportableError


class Rejection(Exception):
    """From a collector to the engine: some environments' ids, and the error that their results are."""


cdef Rows rows_of(LastResults results, EnvIds ids, EnvIds fresh, bint is_whole):
    cdef Rows rows = Rows.__new__(Rows)
    rows.results, rows.ids, rows.fresh, rows.is_whole, rows.selection = results, ids, fresh, is_whole, ids.select()
    for span in fresh.spans[:fresh.length]:
        rows.statuses |= bits_in(results.statuses, span.start, span.stop)
    return rows


@cython.final
cdef class Rows:
    """It is valid only while the collector runs. After a partial reset, the other environments have no infos."""

    cpdef observations(self):
        return self.results.batch(self.ids, self.is_whole)

    cpdef outcomes(self):
        return read_slots(self.results.outcomes, self.results.batches.outcomes, self.selection, True)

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
        cdef Writer packed
        infos = []
        for env_id in self.fresh:
            sections = self.results.sections(env_id)
            if self.results.statuses[<Py_ssize_t>env_id] & Status.INFO_IN_COLUMNS:
                packed = load_info(self.results, env_id)
                sections.info = reader(packed.data, packed.size)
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

    def env_id(self, row):
        return list(self.ids)[row]

    def reject(self, rows, error):
        """End the collection with `error`, as if those rows' environments had raised it."""
        raise Rejection([self.env_id(row) for row in rows], error)


cdef dict reading_errors(LastResults results, EnvIds ids):
    """The error for each of `ids` whose last result cannot be read."""
    cdef Rows row
    errors = {}
    for env_id in ids:
        one = ids_of([env_id])
        row = rows_of(results, one, one, False)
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
        if alike(results.info_formats, span.start, span.stop, 1) < span.stop:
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
                owners.append(packed := load_info(results, env_id))
                batch.add(row, reader(packed.data, packed.size))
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
    if not take_byte(&rest):
        return unpack_value(&rest)
    cdef const char* is_int = take(&rest, len(leaves))
    cdef list parts = results.value_at(FINAL_BUFFER, env_id, &rest)
    for i in range(len(leaves)):
        if is_int[i] and type(leaves[i]) is ArrayLeaf and (<ArrayLeaf>leaves[i]).reads_as_scalar:
            parts[i] = int(parts[i])
    return results.observations.tree.root.join(parts)


cdef Writer load_info(LastResults results, Py_ssize_t env_id):
    cdef Writer packed = Writer()
    results.batches.info_formats.get(results.info_formats[env_id]).load(env_id, packed)
    return packed
