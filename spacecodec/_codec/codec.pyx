"""The codec's public functions, and Codec."""

from cpython.number cimport PyNumber_Index

from spacecodec._codec.buffer cimport create, layout_of, region_of
from spacecodec._codec.keys cimport normalize_keys
from spacecodec._codec.layout cimport Layout
from spacecodec._codec.selection cimport select, select_one
from spacecodec._codec.slots cimport read_slot, read_slots, write_slot, write_slots
from spacecodec._codec.take cimport take_values
from spacecodec._os.memory cimport Region

from spacecodec._codec.compile import compile_space, leaves, snapshot
from spacecodec._codec.flatten import FlatForm


def allocate(space, n, *, memory=None, ragged_bytes=1 << 20):
    """Make a Buffer of blank slots for values of `space`. `n` is their number, or a shape such as `(steps, num_envs)`.

    It lies in new shared memory, or over `memory`, which is any writable, contiguous memory of at least
    `nbytes(space, n)` bytes. Each leaf of no fixed size gets `ragged_bytes` in each slot.
    """
    return create(space, Layout(compile_space(space), n, ragged_bytes), memory)


def nbytes(space, n, *, ragged_bytes=1 << 20):
    """The size of the buffer that `allocate` makes for the same arguments."""
    return Layout(compile_space(space), n, ragged_bytes).nbytes


def write(space, obs, buf, idx):
    """Write one value into the slot `idx`, which has an integer for each axis of `buf.shape`.

    If the value does not fit, raise EncodeError and change nothing.
    """
    write_value(space, obs, buf, idx)


def write_batch(space, batch, buf, idx=None):
    """Write a batch into the slots that `idx` picks, as in `read`, or into all of them.

    The batch has the leading shape of those slots, and is not broadcast. Of a repeated index the last row wins.
    If a row does not fit, raise EncodeError and change nothing.
    """
    write_values(space, batch, buf, idx)


def read(space, buf, idx=None, keys=None, *, bint copy=False):
    """The slots that `idx` picks, or all of them: a batch, or one value if it picks a single slot.

    `idx` is a NumPy index for an array of shape `buf.shape`, except that a negative integer is an IndexError.
    Integers and slices give views of the buffer unless `copy` is set; index arrays and masks give new arrays.
    `keys` picks top-level keys or paths. What it leaves out is absent from a dict, and None in a tuple.
    """
    return read_values(space, buf, idx, keys, copy)


def take(space, batch, idx):
    """The rows that `idx` picks of a batch that is in no buffer, by the rules of `read`."""
    return take_values(space, batch, idx)


cdef int write_value(object space, object obs, object buf, object idx) except -1:
    if type(idx) is not int and not isinstance(idx, tuple):
        try:
            idx = PyNumber_Index(idx)
        except TypeError:
            raise TypeError(
                f"idx must be an integer or a tuple of them, not a {type(idx).__name__}: "
                "the order is write(space, obs, buf, idx), and write_batch writes several slots"
            ) from None
    cdef Region region = region_of(buf)
    cdef Layout layout = layout_of(space, buf, region)
    return write_slot(layout, region, obs, select_one(idx, &layout.header.shape), None)


cdef int write_values(object space, object batch, object buf, object idx) except -1:
    cdef Region region = region_of(buf)
    cdef Layout layout = layout_of(space, buf, region)
    return write_slots(layout, region, batch, layout.everything if idx is None else select(idx, &layout.header.shape))


cdef object read_values(object space, object buf, object idx, object keys, bint copy):
    cdef Region region = region_of(buf)
    cdef Layout layout = layout_of(space, buf, region)
    if keys is not None:
        layout = layout.part(keys)
    if type(idx) is int and layout.header.shape.ndim == 1:
        return read_slot(layout, region, select_one(idx, &layout.header.shape), copy)
    return read_slots(layout, region, layout.everything if idx is None else select(idx, &layout.header.shape), copy)


cdef class Codec:
    """`Codec(space)` has spacecodec's functions as methods, without their first argument.

    It keeps to `space` as that is when the codec is made. Threads may share it, and it can be pickled.
    """

    def __init__(self, space):
        self.tree = compile_space(space)
        self.space = snapshot(space)
        self.listed = leaves(self.space)
        self.flat_forms = {}

    def __reduce__(self):
        return type(self), (self.space,)

    def allocate(self, n, *, memory=None, ragged_bytes=1 << 20):
        """Make a Buffer of blank slots, as `spacecodec.allocate` does."""
        return allocate(self.tree, n, memory=memory, ragged_bytes=ragged_bytes)

    def nbytes(self, n, *, ragged_bytes=1 << 20):
        """The size of the buffer that `allocate` makes for the same arguments."""
        return nbytes(self.tree, n, ragged_bytes=ragged_bytes)

    def write(self, obs, buf, idx):
        """Write one value into the slot `idx`, as `spacecodec.write` does."""
        write_value(self.tree, obs, buf, idx)

    def write_batch(self, batch, buf, idx=None):
        """Write a batch into the slots that `idx` picks, as `spacecodec.write_batch` does."""
        write_values(self.tree, batch, buf, idx)

    def read(self, buf, idx=None, keys=None, *, bint copy=False):
        """The slots that `idx` picks, as `spacecodec.read` gives them."""
        return read_values(self.tree, buf, idx, keys, copy)

    def take(self, batch, idx):
        """The rows that `idx` picks of a batch that is in no buffer, as `spacecodec.take` gives them."""
        return take_values(self.tree, batch, idx)

    def leaves(self):
        """The leaves of the space, depth first and in the order of its keys."""
        return self.listed

    def flatten_batch(self, batch, batch_dims=1, *, keys=None, one_hot=True):
        """`batch` as one array, as `spacecodec.flatten_batch` gives it. The columns are worked out only once."""
        return self.flat_form(keys, one_hot).flatten(batch, batch_dims)

    def unflatten_batch(self, flat, *, keys=None, one_hot=True):
        """The batch that has the flat form `flat`, as `spacecodec.unflatten_batch` gives it."""
        return self.flat_form(keys, one_hot).unflatten(flat)

    cdef object flat_form(self, object keys, bint one_hot):
        options = normalize_keys(keys), one_hot
        if options not in self.flat_forms:
            self.flat_forms[options] = FlatForm(self.space, *options)
        return self.flat_forms[options]
