"""`keys`, which pick parts of a space by their top-level keys or their paths."""

cimport cython

from spacecodec._codec.node cimport Node, Tree

from numbers import Integral
from operator import methodcaller

from spacecodec._codec.containers import DictNode, TupleNode
from spacecodec._codec.messages import located
from spacecodec.errors import LayoutError

cdef tuple SINGLE_KEYS = (str, Integral)


cpdef tuple normalize_keys(object keys):
    """`keys` as a hashable tuple, or None."""
    if keys is None:
        return None
    if isinstance(keys, (set, frozenset)):
        raise TypeError("`keys` gives the order of flat columns, so it cannot be a set")
    if type(keys) is not list and isinstance(keys, SINGLE_KEYS):
        return (keys,)
    return tuple([tuple(key) if isinstance(key, list) else key for key in keys])


def resolve(root, tuple keys, members_of):
    """The path and the part of `root` that each key picks. `members_of` gives a container's parts by key."""
    picked = []
    for key in keys:
        path, part = key if isinstance(key, tuple) and key not in (members_of(root) or ()) else (key,), root
        for depth, step in enumerate(path):
            known = members_of(part) or {}
            if step not in known:
                raise LayoutError(located(path[:depth], f"unknown key {step!r}; the known keys are {list(known)}"))
            part = known[step]
        picked.append((path, part))
    return picked


@cython.final
cdef class Gap(Node):
    """A member of a Tuple that was left out."""

    def describe(self):
        return ""

    cdef int bind(self, tuple path, list leaves) except -1:
        return 0

    cdef object join(self, list parts):
        return None


cdef Tree prune(Tree tree, tuple keys):
    """A tree of the parts that `keys` pick, at the same paths."""
    if not keys:
        raise LayoutError("there is nothing to read: `keys` is empty")
    paths = [path for path, _ in resolve(tree.root, keys, methodcaller("members"))]
    return Tree(pruned(tree.root, paths, keys))


cdef Node pruned(Node node, list paths, tuple keys):
    """A copy of `node` with only what lies at `paths` from it. A tree binds its nodes, so two cannot share one."""
    members = node.members()
    if () in paths and len(paths) > 1:
        raise LayoutError(f"the keys {list(keys)} pick a part of the space twice")
    if members is None:
        return type(node)(*node.arguments)
    below = {key: [()] for key in members} if () in paths else {}
    for path in filter(None, paths):
        below.setdefault(path[0], []).append(path[1:])
    kept = {key: pruned(member, below[key], keys) for key, member in members.items() if key in below}
    if type(node) is DictNode:
        return DictNode(list(kept), list(kept.values()))
    return TupleNode([kept.get(key) or Gap() for key in members])
