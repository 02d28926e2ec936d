"""The codec's public functions, and Codec."""

from cpython.number cimport PyIndex_Check, PyNumber_AsSsize_t

from spacecodec._codec.buffer cimport create, layout_of, region_of
from spacecodec._codec.layout cimport Layout
from spacecodec._os.memory cimport Region

from spacecodec._codec.compile import compile_space, leaves, snapshot
from spacecodec._codec.flatten import FlatForm, normalize_keys


def allocate(space, n, *, memory=None, ragged_bytes=1 << 20):
    """Make a Buffer with `n` blank slots for values of `space`.

    It lies in new shared memory, or over `memory`, which is any writable, contiguous memory of at least
    `nbytes(space, n)` bytes. Each leaf of no fixed size gets `ragged_bytes` in each slot.
    """
    return create(space, Layout(compile_space(space), n, ragged_bytes), memory)


def nbytes(space, n, *, ragged_bytes=1 << 20):
    """The size of a buffer with `n` slots for values of `space`."""
    return Layout(compile_space(space), n, ragged_bytes).nbytes


def write(space, obs, buf, idx):
    """Write one value into slot `idx`. If it does not fit, raise EncodeError and change nothing."""
    write_slot(space, obs, buf, idx)


def write_batch(space, batch, buf):
    """Write a batch into all slots. If it does not fit, raise EncodeError and change nothing."""
    cdef Region region = region_of(buf)
    layout_of(space, buf, region).write_batch(region, batch)


def read(space, buf, idx=None, *, bint copy=False):
    """The batch of all slots, or the value in slot `idx`. Its arrays are views of the buffer unless `copy` is set."""
    return read_slots(space, buf, idx, copy)


cdef inline int write_slot(object space, object obs, object buf, object idx) except -1:
    if type(idx) is not int and not PyIndex_Check(idx):
        raise TypeError(f"idx must be an integer, not a {type(idx).__name__}: the order is write(space, obs, buf, idx)")
    cdef Region region = region_of(buf)
    return layout_of(space, buf, region).write(region, obs, PyNumber_AsSsize_t(idx, IndexError))


cdef inline object read_slots(object space, object buf, object idx, bint copy):
    cdef Region region = region_of(buf)
    cdef Layout layout = layout_of(space, buf, region)
    if idx is None:
        return layout.read_batch(region, copy)
    return layout.read(region, PyNumber_AsSsize_t(idx, IndexError), copy)


cdef class Codec:
    """spacecodec's functions as methods, for `space` as it is when the codec is made."""

    def __init__(self, space):
        self.tree = compile_space(space)
        self.space = snapshot(space)
        self.listed = leaves(self.space)
        self.flat_forms = {}

    def __reduce__(self):
        return type(self), (self.space,)

    def allocate(self, n, *, memory=None, ragged_bytes=1 << 20):
        return allocate(self.tree, n, memory=memory, ragged_bytes=ragged_bytes)

    def nbytes(self, n, *, ragged_bytes=1 << 20):
        return nbytes(self.tree, n, ragged_bytes=ragged_bytes)

    def write(self, obs, buf, idx):
        write_slot(self.tree, obs, buf, idx)

    def write_batch(self, batch, buf):
        write_batch(self.tree, batch, buf)

    def read(self, buf, idx=None, *, bint copy=False):
        return read_slots(self.tree, buf, idx, copy)

    def leaves(self):
        return self.listed

    def flatten_batch(self, batch, *, keys=None, one_hot=True):
        return self.flat_form(keys, one_hot).flatten(batch)

    def unflatten_batch(self, flat, *, keys=None, one_hot=True):
        return self.flat_form(keys, one_hot).unflatten(flat)

    cdef object flat_form(self, object keys, bint one_hot):
        options = normalize_keys(keys), one_hot
        if options not in self.flat_forms:
            self.flat_forms[options] = FlatForm(self.space, *options)
        return self.flat_forms[options]
