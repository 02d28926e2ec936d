cimport cython
from cpython.long cimport PyLong_AsSsize_t
from libc.stdint cimport uint32_t, uint8_t
from libc.string cimport memcmp

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport Selection
from spacecodec._engine.protocol.requests cimport MIN_LOAN_BYTES
from spacecodec._os.platform cimport Region
from spacecodec._wire.values cimport Writer


cpdef enum RowKind:
    # Users see the first two bits. In AgentsAsEnvs those and the last are one agent's, and the rest its environment's.
    IS_FIRST = 1
    IS_TRANSITION = 2
    STEPPED = 4  # it answers a step, even one in which nobody acted, and is neither an autoreset nor a restart
    RESTARTED = 8  # its worker was replaced, so its episode ends on the observation of the row before
    ENDS_EPISODE = 16
    STARTS_EPISODE = 32  # the environment has been reset since the row before, even if that observation was never seen
    AFTER_END = 64  # the episode was over before this row, and the caller had not reset it
    UNOBSERVED = 128  # its observation only fills the row: a repeat after a restart, or for an agent that got none

cdef enum:
    FEW_SPANS = 8

cdef struct Span:
    Py_ssize_t start
    Py_ssize_t stop


@cython.final
cdef class EnvIds:
    cdef Span* spans
    cdef Py_ssize_t length  # of `spans`
    cdef Py_ssize_t capacity
    cdef Py_ssize_t count  # of environments
    cdef Span[FEW_SPANS] few  # the room of `spans` until they outgrow it

    cdef int append(self, Py_ssize_t start, Py_ssize_t stop) except -1
    cdef int extend(self, EnvIds others) except -1
    cdef void clear(self) noexcept
    cdef EnvIds head(self, Py_ssize_t count)
    cdef Selection select(self)
    cdef object to_array(self)


cpdef EnvIds ids_of(object items)


cdef inline Py_ssize_t end_of_equal(const void* items, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t size) noexcept:
    """Where the items that equal the one at `start` end, or `stop`. Each has `size` bytes."""
    cdef const char* first = <const char*>items + start * size
    cdef Py_ssize_t count = 1
    if stop - start > 1 and memcmp(first, first + size, (stop - start - 1) * size) == 0:
        return stop
    while start + count < stop and memcmp(first, first + count * size, size) == 0:
        count += 1
    return start + count


cdef inline uint8_t bits_in(const uint8_t* flags, Py_ssize_t start, Py_ssize_t stop) noexcept:
    cdef uint8_t bits = 0
    while start < stop:
        bits, start = bits | flags[start], end_of_equal(flags, start, stop, 1)
    return bits


cdef struct Field:
    Py_ssize_t offset  # in a packed value
    Py_ssize_t size


@cython.final
cdef class RowFormat:
    cdef uint8_t id
    cdef bytes template
    cdef Writer storage  # owns `fields`
    cdef const Field* fields
    cdef Py_ssize_t count
    cdef char* columns
    cdef Py_ssize_t rows

    cdef bint fits(self, const char* packed, Py_ssize_t size) noexcept
    cdef void store(self, Py_ssize_t row, const char* packed) noexcept
    cdef int load(self, Py_ssize_t row, Writer out) except -1
    cdef list batches(self, Span rows)


@cython.final
cdef class RowFormats:
    cdef list known  # by id, from 1
    cdef char* templates
    cdef Py_ssize_t used  # bytes of them
    cdef Py_ssize_t room
    cdef Py_ssize_t rows

    cdef RowFormat get(self, uint8_t id)
    cdef RowFormat find(self, const char* packed, Py_ssize_t size)
    cdef RowFormat define(self, const char* packed, Py_ssize_t size)


cdef RowFormat format_like(bytes template)


cdef inline char* column_at(RowFormat format, Py_ssize_t offset) noexcept:
    """The column of the field at `offset`. No two overlap, since no two fields do."""
    return format.columns + offset * format.rows


@cython.final
cdef class Batches:
    cdef readonly object geometry
    cdef Py_ssize_t num_envs
    cdef Py_ssize_t num_rows
    cdef list row_starts  # of each shard, and the end of the last; None where each environment has one row
    cdef Region memory
    cdef Region observations  # at the start of the memory
    cdef Region outcomes
    cdef RowFormats action_formats
    cdef RowFormats info_formats

    cdef uint8_t* row_kinds
    cdef uint32_t* ring_head  # the place that the next observation takes

    # By environment.
    cdef uint8_t* statuses
    cdef double* finish_times  # only of requests with `report_each`
    cdef double* step_seconds
    cdef uint32_t* ring_places
    cdef list request_payloads
    cdef list reply_payloads

    cdef object pop_reply(self, Py_ssize_t env_id)
    cdef Py_ssize_t take_place(self, Py_ssize_t env_id) noexcept
    cdef EnvIds rows_of(self, EnvIds ids)
    cdef EnvIds owners_of(self, EnvIds rows)


cdef inline Span row_span(Batches batches, Py_ssize_t start, Py_ssize_t stop) noexcept:
    """The rows of the environments from `start` up to `stop`."""
    if batches.row_starts is None:
        return Span(start, stop)
    return Span(PyLong_AsSsize_t(batches.row_starts[start]), PyLong_AsSsize_t(batches.row_starts[stop]))


cdef inline bint is_lent(LeafNode leaf, Py_ssize_t num_rows) noexcept:
    return leaf.is_array and num_rows * leaf.packed_size >= MIN_LOAN_BYTES


cdef Layout observation_layout(Tree tree, Batches batches)
cdef Layout outcome_layout(Tree tree, Py_ssize_t num_rows)
