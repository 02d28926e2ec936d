"""What users hold and call: Buffer, the codec's functions, and Codec."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.number cimport PyNumber_Index
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from spacecodec._codec.caches cimport recall
from spacecodec._codec.layout cimport (
    Header, Layout, header_size, layout_for, read_header, read_slot, read_slots, starts_with, write_slot, write_slots,
)
from spacecodec._codec.node cimport Tree, has_members, normalize_keys
from spacecodec._codec.selection cimport as_tuple, select, select_one
from spacecodec._codec.take cimport take_values, tree_of
from spacecodec._os.platform cimport MemoryFile, Region, borrow, map_file

import contextlib
import errno
import weakref
from functools import partial
from multiprocessing.reduction import ForkingPickler

from numpy import ndarray

from spacecodec._codec.caches import remember
from spacecodec._codec.compile import compile_space, leaves, registry, snapshot
from spacecodec._codec.flatten import FlatForm
from spacecodec._codec.messages import misfit, show, show_size, with_advice
from spacecodec._codec.node import TupleNode
from spacecodec._os.memmaps import MappedFile, map_part
from spacecodec._os.processes import is_shared_array
from spacecodec._os.system import hand_over, new_memory, open_handed
from spacecodec._wire.pickling import UnportableError, dumps, loads
from spacecodec.errors import EncodeError, LayoutError

cdef object TUPLE_NODE = TupleNode


cdef enum:
    MAX_RAW_LAYOUTS = 4096
    MAX_OTHER_LAYOUTS = 64  # fewer, as these keep their spaces alive

# (id of a space, address of raw memory) -> (weak reference to the space, Layout). It holds no export.
cdef dict raw_layouts = {}

# A buffer that arrives again gets the mapping that it has already, since a write tells a view of it by its address.
# They are weak references, whose callback is no Python code, since that would swallow a Ctrl-C.
cdef dict mappings = {}


@cython.final
cdef class Buffer:
    """Slots for the values of a space, in one block of memory. `allocate` makes one.

    It supports the buffer protocol and `with`. `multiprocessing` hands it to other processes, which then share it.
    """

    # Without the GIL, another thread may replace these while one is being read, so they are under a critical section.
    cdef Region region  # None once closed
    cdef MemoryFile file  # that other processes can map, or None
    cdef object memory  # the caller's, or None
    cdef object space
    cdef Layout layout

    cdef Header header
    cdef Py_ssize_t file_offset
    cdef bint is_borrowed  # so that the caller could lay it out again
    cdef dict other_layouts
    cdef readonly Py_ssize_t nbytes
    """The size of the memory in bytes, which includes room that has never been written."""
    cdef object __weakref__

    def __cinit__(self):
        self.other_layouts = {}

    def __init__(self):
        raise TypeError("a Buffer is made by spacecodec.allocate")

    @property
    def n(self):
        """The number of slots, which is the product of `shape`."""
        return self.header.n

    @property
    def shape(self):
        """The leading shape, which an index applies to."""
        return as_tuple(&self.header.shape)

    def close(self):
        """Let go of the memory. Views that were read from it stay valid, and keep it until they are gone."""
        with cython.critical_section(self):
            _freed_outside = self.region, self.file, self.memory
            self.region = self.file = self.memory = None

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Region region = region_of(self)
        PyBuffer_FillInfo(view, region, region.data, self.nbytes, False, flags)

    def __reduce__(self):
        raise TypeError(
            "a Buffer cannot be pickled or copied, as the copy would share nothing. "
            "Hand it over with multiprocessing (Process, Pipe, Queue or Pool), or use read(space, buf, copy=True)"
        )

    def __repr__(self):
        slots = f"n={self.n}" if self.header.shape.ndim == 1 else f"shape={self.shape}"
        return f"<spacecodec.Buffer {slots} nbytes={self.nbytes}{' closed' if self.region is None else ''}>"


cdef Buffer create(object space, Layout layout, object memory):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    if memory is None:
        try:
            buffer.file = new_memory(layout.nbytes)
            buffer.region = map_file(buffer.file, layout.nbytes)
        except OSError as error:
            raise LayoutError(
                f"{show_size(layout.nbytes)} of shared memory cannot be mapped: {error}."
                + ("" if error.errno in (errno.EMFILE, errno.ENFILE) else f" {layout.explain_size()}")
            ) from error
    elif getattr(getattr(memory, "dtype", None), "hasobject", False) or getattr(memory, "format", None) == "O":
        raise LayoutError("the memory holds Python objects, not bytes")
    else:
        buffer.region, buffer.memory, buffer.is_borrowed = borrow(memory), memory, True
        layout.check_memory(buffer.region)
        buffer.file, buffer.file_offset = blank(layout, buffer.region, memory)
    memcpy(buffer.region.data, &layout.header, header_size(&layout.header))
    if memory is not None:
        remember_raw(space, buffer.region, layout)
    if buffer.file is not None:
        key = buffer.file.identity, buffer.file_offset, layout.nbytes
        mappings[key] = weak_entry(key, buffer.region)
    buffer.space, buffer.layout, buffer.header, buffer.nbytes = space, layout, layout.header, layout.nbytes
    return buffer


cdef tuple blank(Layout layout, Region region, object memory):
    """Blank the caller's memory. Returns the file that other processes can map, or None, and the offset in it."""
    mapped, parts = MappedFile(memory, region), layout.fixed_parts()
    size, room = sum([size for _, size in parts]), mapped.room()
    if size > room:
        raise LayoutError(
            f"the disk cannot hold the memory map: its leaves of a fixed size take {show_size(size)}, "
            f"and there is room for {show_size(room)}. {layout.explain_size()}"
        )
    for start, size in parts:
        mapped.zero(start, size)
    return mapped.named_file, mapped.offset


cdef object weak_entry(tuple key, Region region):
    return weakref.ref(region, partial(mappings.pop, key))


cdef Region region_of(object buf):
    if type(buf) is not Buffer:
        return borrow(buf)
    with cython.critical_section(buf):
        if (<Buffer>buf).region is not None:
            return (<Buffer>buf).region
    raise LayoutError("the buffer is closed")


cdef Layout layout_of(object space, object buf, Region region):
    if type(buf) is not Buffer:
        return layout_of_raw(space, region)
    if (<Buffer>buf).is_borrowed and not starts_with(region.data, &(<Buffer>buf).header):
        raise LayoutError("the memory under this buffer has been overwritten, or laid out again")
    with cython.critical_section(buf):
        if space is (<Buffer>buf).space and space is not None:
            return (<Buffer>buf).layout
    return layout_of_other(space, <Buffer>buf, region)


cdef Layout layout_of_other(object space, Buffer buffer, Region region):
    cdef Layout layout
    entry = recall(buffer.other_layouts, <uintptr_t><void*>space)
    if entry is not None:
        return (<tuple>entry)[1]
    layout = layout_for(space, &buffer.header)
    layout.check_memory(region)
    with cython.critical_section(buffer):
        if buffer.space is None:  # the first use in a child process
            buffer.space, buffer.layout = space, layout
            return layout
    # The entry holds the space, so no other object can take its id.
    remember(buffer.other_layouts, <uintptr_t><void*>space, (space, layout), MAX_OTHER_LAYOUTS)
    return layout


cdef Layout layout_of_raw(object space, Region region):
    cdef Header header
    cdef Layout layout = None
    read_header(region, &header)
    entry = recall(raw_layouts, (<uintptr_t><void*>space, <uintptr_t>region.data))
    if entry is not None:
        reference, layout = entry
        if (reference if type(reference) is Tree else reference()) is not space:
            layout = None
    if layout is None or not starts_with(&header, &layout.header):
        layout = layout_for(space, &header)
        remember_raw(space, region, layout)
    layout.check_memory(region)
    return layout


cdef int remember_raw(object space, Region region, Layout layout) except -1:
    reference = space if type(space) is Tree else weakref.ref(space)
    key = <uintptr_t><void*>space, <uintptr_t>region.data
    remember(raw_layouts, key, (reference, layout), MAX_RAW_LAYOUTS)
    return 0


def _reduce_for_child(Buffer buffer):
    with cython.critical_section(buffer):
        file, memory = buffer.file, buffer.memory
    region_of(buffer)
    if file is None and not is_shared_array(memory):
        raise TypeError(
            f"a Buffer over a {type(memory).__name__} cannot be sent to another process. "
            "Use a writable np.memmap of a file that can be opened by its name, "
            "or open the same memory there and pass that to write and read as `buf`"
        )
    registrations = []
    for entry in registry.copy().items():  # another thread may be registering
        with contextlib.suppress(UnportableError):  # a child that needs it gets a LayoutError
            registrations.append(dumps(entry))
    source = memory if file is None else hand_over(file)
    return _attach, (source, buffer.file_offset, buffer.nbytes, buffer.is_borrowed, registrations)


def _attach(source, offset, nbytes, is_borrowed, registrations):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    for entry in registrations:
        with contextlib.suppress(UnportableError):
            registry.setdefault(*loads(entry))
    if is_shared_array(source):
        buffer.region, buffer.memory = borrow(source), source
    else:
        buffer.file = open_handed(source)
        key = buffer.file.identity, offset, nbytes
        if (reference := mappings.get(key)) is not None:
            buffer.region = reference()
        if buffer.region is None:
            region = borrow(map_part(buffer.file, offset, nbytes))
            buffer.region = mappings.setdefault(key, weak_entry(key, region))()  # another thread's may come first
            if buffer.region is None:  # the last one is just going
                buffer.region, mappings[key] = region, weak_entry(key, region)
    buffer.is_borrowed, buffer.file_offset, buffer.nbytes = is_borrowed, offset, nbytes
    read_header(buffer.region, &buffer.header)
    return buffer


ForkingPickler.register(Buffer, _reduce_for_child)


def allocate(space, n, *, memory=None, ragged_bytes=1 << 20):
    """Make a Buffer of blank slots for values of `space`. `n` is their number, or a shape such as `(steps, num_envs)`.

    It lies in new shared memory, or over `memory`, which is any writable, contiguous memory of at least
    `nbytes(space, n)` bytes. Each leaf of no fixed size gets `ragged_bytes` in each slot.
    """
    return create(space, Layout(compile_space(space), n, ragged_bytes), memory)


def nbytes(space, n, *, ragged_bytes=1 << 20):
    """The size of the buffer that `allocate` makes for the same `n` and `ragged_bytes`."""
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
    cdef Tree tree = tree_of(space)
    try:
        return take_values(tree, unless_of_tuples(tree, batch), idx)
    except EncodeError as error:
        raise unless_unstacked(error, tree, batch)


def stack(space, values):
    """A sequence of single values, such as `infos["final_obs"][truncations]`, as one new batch. It may be empty."""
    if not has_members(values):
        raise misfit((), "a sequence of single values", show(values), "A batch needs no stacking")
    try:
        return tree_of(space).stack(list(values))
    except EncodeError as error:
        raise with_advice(error, "Pass only values of the space: of `final_obs`, those rows that its mask picks")


cdef inline object unless_of_tuples(Tree tree, object batch):
    """An array of as many tuples as each has items, as `final_obs` may be, would pass for their transposed batch."""
    if type(tree.root) is TUPLE_NODE and isinstance(batch, ndarray) and batch.dtype == object:
        if any([isinstance(each, tuple) for each in batch.flat]):
            raise misfit((), "a tuple of batches", "an array of tuples")
    return batch


cdef object unless_unstacked(object error, Tree tree, object batch):
    """`error`, with other advice if the batch is a sequence of single values."""
    if isinstance(batch, (list, tuple)) or getattr(batch, "dtype", None) == object:
        with contextlib.suppress(EncodeError, TypeError):
            tree.stack([value for value in batch if value is not None])
            return with_advice(error, "If this is a sequence of single values, make a batch of it with `stack`")
    return error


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
    selection = layout.everything if idx is None else select(idx, &layout.header.shape)
    try:
        return write_slots(layout, region, unless_of_tuples(layout.tree, batch), selection)
    except EncodeError as error:
        raise unless_unstacked(error, layout.tree, batch)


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
        """The size of the buffer that `allocate` makes for the same `n` and `ragged_bytes`."""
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
        return take(self.tree, batch, idx)

    def stack(self, values):
        """A sequence of single values as one new batch, as `spacecodec.stack` gives it."""
        return stack(self.tree, values)

    def leaves(self):
        """The leaves of the space, depth first and in the order of its keys."""
        return self.listed

    def flatten_batch(self, batch, batch_dims=1, *, keys=None, one_hot=True):
        """`batch` as one array, as `spacecodec.flatten_batch` gives it. The columns are worked out only once."""
        return self.flat_form(keys, one_hot).flatten(batch, batch_dims)

    def unflatten_batch(self, flat, *, keys=None, one_hot=True):
        """The batch whose flat form is `flat`, as `spacecodec.unflatten_batch` gives it with `keys` and `one_hot`."""
        return self.flat_form(keys, one_hot).unflatten(flat)

    cdef object flat_form(self, object keys, bint one_hot):
        options = normalize_keys(keys), one_hot
        if options not in self.flat_forms:
            self.flat_forms[options] = FlatForm(self.space, *options)
        return self.flat_forms[options]
