"""Buffer, and the caches that say which layout a space means for a buffer or for raw memory."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport uintptr_t
from posix.unistd cimport close

from spacecodec._codec.layout cimport Header, Layout, layout_for, read_header, starts_with
from spacecodec._os.memory cimport Region, borrow, map_file
from spacecodec._codec.node cimport Tree
from spacecodec._codec.shapes cimport as_tuple

import contextlib
import errno
import mmap
import os
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler

from spacecodec._codec.caches import remember
from spacecodec._codec.compile import registry
from spacecodec._codec.messages import show_size
from spacecodec._os.memmaps import open_mapped_file
from spacecodec._wire.pickling import UnportableError, dumps, loads
from spacecodec._os.platform import anonymous_file
from spacecodec._os.processes import is_shared_array
from spacecodec.errors import LayoutError


cdef enum:
    MAX_RAW_LAYOUTS = 4096
    MAX_OTHER_LAYOUTS = 64  # fewer, as these keep their spaces alive

# (id of a space, address of raw memory) -> (weak reference to the space, Layout). It holds no export.
cdef dict raw_layouts = {}

# A buffer that arrives again gets the mapping that it has already, since a write tells a view of it by its address.
cdef object mappings = weakref.WeakValueDictionary()


@cython.final
cdef class Buffer:
    """Slots for the values of a space, in one block of memory. `allocate` makes one.

    It supports the buffer protocol and `with`. `multiprocessing` hands it to other processes, which then share it.
    """

    def __cinit__(self):
        self.fd = -1
        self.other_layouts = {}

    def __init__(self):
        raise TypeError("a Buffer is made by spacecodec.allocate")

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)

    @property
    def n(self):
        """The number of slots."""
        return self.header.n

    @property
    def shape(self):
        """The leading shape, which an index applies to."""
        return as_tuple(&self.header.shape)

    def close(self):
        """Let go of the memory. Views that were read from it stay valid, and keep it until they are gone."""
        self.region = self.memory = None
        if self.fd >= 0:
            close(self.fd)
            self.fd = -1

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
            buffer.fd = anonymous_file(layout.nbytes)
            buffer.region = map_file(buffer.fd, layout.nbytes)
        except OSError as error:
            raise LayoutError(
                f"{show_size(layout.nbytes)} of shared memory cannot be mapped: {error}."
                + ("" if error.errno in (errno.EMFILE, errno.ENFILE) else f" {layout.explain_size()}")
            ) from error
    elif getattr(getattr(memory, "dtype", None), "hasobject", False) or getattr(memory, "format", None) == "O":
        raise LayoutError("the memory holds Python objects, not bytes")
    else:
        buffer.region, buffer.memory = borrow(memory), memory
        layout.check_memory(buffer.region)
        buffer.fd, buffer.file_offset = open_mapped_file(memory)
    layout.lay_out(buffer.region, memory is None)
    if memory is not None:
        remember_raw(space, buffer.region, layout)
    if buffer.fd >= 0:
        mappings[part_of_file(buffer.fd, buffer.file_offset, layout.nbytes)] = buffer.region
    buffer.space, buffer.layout, buffer.header, buffer.nbytes = space, layout, layout.header, layout.nbytes
    return buffer


cdef tuple part_of_file(int fd, Py_ssize_t offset, Py_ssize_t size):
    status = os.fstat(fd)
    return status.st_dev, status.st_ino, offset, size


cdef Region region_of(object buf):
    if type(buf) is not Buffer:
        return borrow(buf)
    if (<Buffer>buf).region is None:
        raise LayoutError("the buffer is closed")
    return (<Buffer>buf).region


cdef Layout layout_of(object space, object buf, Region region):
    if type(buf) is not Buffer:
        return layout_of_raw(space, region)
    if (<Buffer>buf).memory is not None and not starts_with(region.data, &(<Buffer>buf).header):
        raise LayoutError("the memory under this buffer has been overwritten, or laid out again")
    if space is (<Buffer>buf).space and space is not None:
        return (<Buffer>buf).layout
    return layout_of_other(space, <Buffer>buf, region)


cdef Layout layout_of_other(object space, Buffer buffer, Region region):
    cdef Layout layout
    entry = buffer.other_layouts.get(<uintptr_t><void*>space)
    if entry is not None:
        return (<tuple>entry)[1]
    layout = layout_for(space, &buffer.header)
    layout.check_memory(region)
    if buffer.space is None:  # the first use in a child process
        buffer.space, buffer.layout = space, layout
    else:  # the entry holds the space, so no other object can take its id
        remember(buffer.other_layouts, <uintptr_t><void*>space, (space, layout), MAX_OTHER_LAYOUTS)
    return layout


cdef Layout layout_of_raw(object space, Region region):
    cdef Header header
    cdef Layout layout = None
    read_header(region, &header)
    entry = raw_layouts.get((<uintptr_t><void*>space, <uintptr_t>region.data))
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
    region_of(buffer)
    if buffer.fd >= 0:
        source = DupFd(buffer.fd)
    elif is_shared_array(buffer.memory):
        source = buffer.memory
    else:
        raise TypeError(
            f"a Buffer over a {type(buffer.memory).__name__} cannot be sent to another process. "
            "Use a writable np.memmap of a file that can be opened by its name, "
            "or open the same memory there and pass that to write and read as `buf`"
        )
    registrations = []
    for entry in registry.items():
        with contextlib.suppress(UnportableError):  # a child that needs it gets a LayoutError
            registrations.append(dumps(entry))
    return _attach, (source, buffer.file_offset, buffer.nbytes, buffer.memory is not None, registrations)


def _attach(source, offset, nbytes, is_borrowed, registrations):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    for entry in registrations:
        with contextlib.suppress(UnportableError):
            registry.setdefault(*loads(entry))
    if hasattr(source, "detach"):
        buffer.fd = source.detach()
        os.set_inheritable(buffer.fd, False)
        key, skipped = part_of_file(buffer.fd, offset, nbytes), offset % mmap.ALLOCATIONGRANULARITY
        buffer.region = mappings.get(key)
        if buffer.region is None:
            mapping = map_file(buffer.fd, skipped + nbytes, offset - skipped)
            buffer.region = mappings[key] = borrow(memoryview(mapping)[skipped:])
    else:
        buffer.region = borrow(source)
    buffer.memory = source if is_borrowed else None
    buffer.file_offset, buffer.nbytes = offset, nbytes
    read_header(buffer.region, &buffer.header)
    return buffer


ForkingPickler.register(Buffer, _reduce_for_child)
