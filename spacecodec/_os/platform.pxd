cimport cython
from libc.stdint cimport intptr_t, uint32_t, uint64_t


cdef extern from "platform.h" nogil:
    ctypedef intptr_t Handle "sc_handle"

    const char* SC_SYSTEM
    int last_error "sc_last_error"()

    uint32_t load "sc_load"(uint32_t* word)
    void store "sc_store"(uint32_t* word, uint32_t value)
    uint32_t swap "sc_swap"(uint32_t* word, uint32_t value)
    bint swap_if "sc_swap_if"(uint32_t* word, uint32_t expected, uint32_t value)
    uint32_t add "sc_add"(uint32_t* word, uint32_t amount)
    void publish "sc_publish"(uint32_t* word, uint32_t value)
    void touch "sc_touch"(uint32_t* word)
    void prefetch "sc_prefetch"(const void* address)

    double now "sc_now"()
    double wall_time "sc_wall_time"()

    bint sleep "sc_sleep"(uint32_t* word, uint32_t expected, uint32_t bits, Handle bell, double timeout)
    void wake "sc_wake"(uint32_t* word, uint32_t bits)
    void sc_ring(Handle bell)
    void await_ring "sc_await_ring"(Handle bell)
    void give_way "sc_yield"()
    void spread "sc_spread"(int worker, int workers)

    int sc_memory_file()
    void* sc_map(Handle file, size_t offset, size_t size, bint is_private)
    bint sc_commit(void* data, size_t size)
    void sc_unmap(void* data, size_t size)
    void close_handle "sc_close"(Handle file)
    void sc_find_mapping(const void* address, uint64_t* place)
    Handle open_pagemap "sc_open_pagemap"()
    bint has_diverged "sc_has_diverged"(Handle pagemap, const char* data, size_t size)
    void zero_lazily "sc_zero_lazily"(char* data, size_t size)
    void stream "sc_stream"(char* target, const char* source, size_t size, const char* upcoming)
    void end_streams "sc_end_streams"()

    ctypedef struct Part "sc_part":
        void* data
        size_t size

    ctypedef struct Polled "sc_polled":
        Handle fd
        short events
        short revents

    ctypedef enum Trouble "sc_trouble":
        FAILED "SC_FAILED"
        WOULD_BLOCK "SC_WOULD_BLOCK"
        INTERRUPTED "SC_INTERRUPTED"
        HUNG_UP "SC_HUNG_UP"

    enum:
        MAX_PARTS "SC_MAX_PARTS"
        MAX_BYTES "SC_MAX_BYTES"
        SC_HAS_EPOLL
        SC_HAS_PAGEMAP
        POLLIN
        POLLOUT
        POLLHUP
        POLLERR

    Py_ssize_t sc_send(Handle socket, const Part* parts, int count)
    Py_ssize_t sc_receive(Handle socket, char* data, size_t size)
    int sc_poll(Polled* entries, int count, double timeout)
    int last_socket_error "sc_last_socket_error"()
    Trouble trouble_of "sc_trouble_of"(int error)

    int sc_die_with(int owner, Handle sentinel)
    bint sc_is_orphaned()
    void sc_set_mark(uint64_t mark)
    uint64_t sc_mark_of(int pid)
    void sc_kill_marked()
    int sc_die_in(int seconds)
    int sc_leave_signal_to_owner(int number, int owner)


cdef extern from "platform.h":
    int raise_error "sc_raise"(int error) except -1


@cython.final
cdef class MemoryFile:
    cdef readonly Handle handle
    cdef readonly object identity


@cython.final
cdef class Region:
    cdef char* data
    cdef readonly Py_ssize_t size
    cdef bint is_mapping
    cdef Py_buffer export
    cdef object __weakref__


cdef Region borrow(object memory)
cpdef Region map_file(MemoryFile file, Py_ssize_t size, Py_ssize_t offset=*, bint private=*)
cdef Region map_private(Py_ssize_t size, list parts=*)


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t unit) noexcept:
    return (size + unit - 1) // unit * unit
