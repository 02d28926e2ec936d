cimport cython


cdef inline object recall(dict cache, object key):
    """The entry, or None. Cython's `get` borrows it for a moment, in which another thread could evict it."""
    with cython.critical_section(cache):
        return cache.get(key)
