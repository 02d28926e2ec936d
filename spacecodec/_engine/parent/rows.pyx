"""The results of some environments, for a collector to shape into what its front end returns."""

cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.selection cimport select_slots
from spacecodec._codec.slots cimport read_slots
from spacecodec._engine.parent.infos cimport InfoBatch, SteadyRows
from spacecodec._engine.parent.results cimport LastResults, Sections
from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec._engine.protocol.requests cimport FINAL_BUFFER, Status
from spacecodec._wire.stream cimport Reader, Writer, reader, take, take_byte
from spacecodec._wire.values cimport unpack_value


cdef Rows rows_of(LastResults results, EnvIds ids, EnvIds fresh, bint is_whole):
    cdef Rows rows = Rows.__new__(Rows)
    cdef Py_ssize_t env_id
    cdef int statuses = 0
    for env_id in fresh.data[:fresh.count]:
        statuses |= results.statuses[env_id]
    rows.results, rows.ids, rows.fresh, rows.is_whole, rows.statuses = results, ids, fresh, is_whole, statuses
    rows.selection = select_slots(ids.data, ids.count)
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
        cdef LastResults results = self.results
        cdef SteadyRows steady = SteadyRows.__new__(SteadyRows, self.selection)
        cdef InfoBatch batch = InfoBatch.__new__(InfoBatch, steady, unbatched_keys)
        cdef Sections sections
        cdef Py_ssize_t i, row, env_id, in_payloads = 0
        cdef uint8_t status
        cdef Reader unsteady
        cdef Writer packed
        owners = []
        for i in range(self.fresh.count):
            env_id = self.fresh.data[i]
            row, status = i if self.fresh is self.ids else env_id, results.statuses[env_id]
            if status & Status.INFO_IN_COLUMNS:
                if steady.format is None:
                    steady.format = results.batches.info_formats.get(results.info_formats[env_id])
                    batch.add_steady()
                if steady.format.id == results.info_formats[env_id]:
                    steady.mask[row], steady.count = True, steady.count + 1
                else:  # it was asked for before the format changed
                    owners.append(packed := load_info(results, env_id))
                    batch.add(row, reader(packed.data, packed.size))
            elif status & (Status.HAS_FINAL | Status.INFO_IN_PAYLOAD):
                sections = results.sections(env_id)
                if status & Status.HAS_FINAL:
                    batch.add(row, sections.final_info)
                if status & Status.INFO_IN_PAYLOAD:
                    batch.add(row, sections.info)
                    if not status & Status.HAS_FINAL:
                        unsteady, in_payloads = sections.info, in_payloads + 1
        results.info_chooser.observe(steady.count, in_payloads, &unsteady)
        return batch.build()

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
        for i in range(self.fresh.count if self.statuses & Status.HAS_FINAL else 0):
            env_id = self.fresh.data[i]
            if self.results.statuses[env_id] & Status.HAS_FINAL:
                finals.append((i if self.fresh is self.ids else env_id, final_observation(self.results, env_id)))
        return finals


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
