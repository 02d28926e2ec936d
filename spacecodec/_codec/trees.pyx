"""The trees of spaces that have no buffer to keep them. A space is compiled again only when it has changed."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from spacecodec._codec.caches cimport recall
from spacecodec._codec.node cimport Tree

from spacecodec._codec.caches import remember
from spacecodec._codec.compile import children, compile_space


cdef enum:
    MAX_TREES = 64

# id of a space -> (the space, so that nothing takes its id; its Tree; its dicts, each with the contents that it had)
cdef dict trees = {}


cdef Tree tree_of(object space):
    if type(space) is Tree:
        return <Tree>space
    cdef tuple entry = recall(trees, <uintptr_t><void*>space)
    if entry is None or has_changed(entry[2]):
        tree = compile_space(space)
        entry = space, tree, [(each, [x for item in each.items() for x in item]) for each in dicts_of(space)]
        remember(trees, <uintptr_t><void*>space, entry, MAX_TREES)
    return entry[1]


cdef list dicts_of(object space):
    """The attributes of `space` and of its subspaces, and the members of each Dict."""
    cdef list found = [vars(space)]
    members = children(space)
    if members is not None:
        if isinstance(space.spaces, dict):
            found.append(space.spaces)
        for member in members.values():
            found += dicts_of(member)
    return found


cdef bint has_changed(list dicts) except -1:
    cdef list before
    cdef Py_ssize_t i, position
    cdef PyObject* key
    cdef PyObject* value
    for now, before in dicts:
        with cython.critical_section(now):
            if 2 * len(now) != len(before):
                return True
            position = 0
            for i in range(0, len(before), 2):
                PyDict_Next(now, &position, &key, &value)
                if key != <PyObject*>before[i] or value != <PyObject*>before[i + 1]:
                    return True
    return False
