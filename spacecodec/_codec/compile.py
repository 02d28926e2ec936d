"""From a space to its tree of nodes, and the registry of custom spaces."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import utils

from spacecodec._codec.leaves import ArrayLeaf
from spacecodec._codec.messages import Path, located, show
from spacecodec._codec.node import DictNode, Node, Tree, TupleNode
from spacecodec._codec.ragged import CustomLeaf, GraphLeaf, OneOfLeaf, RegisteredLeaf, SequenceLeaf, StackLeaf, TextLeaf
from spacecodec.errors import LayoutError

MAX_DEPTH = 100
MAX_LEAVES = 1_000_000
ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_BUILT_IN = frozenset((*ARRAYS, spaces.Dict, spaces.Tuple, spaces.Text, spaces.Sequence, spaces.OneOf, spaces.Graph))
_BATCHING = (utils.batch_space, utils.concatenate, utils.iterate, utils.create_empty_array)


class Leaf(NamedTuple):
    """A part of a space that is not a Dict or a Tuple.

    Its `path` has the keys and positions that lead to it, and `space` is the part itself. `shape` and `dtype` are those
    of one value, or None unless it is stored as an array.
    """

    path: tuple[Hashable, ...]
    space: Space[Any]
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None


class Registration(NamedTuple):
    as_space: Callable[[Any], Space[Any]]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


registry: dict[type, Registration] = {}


def register(
    space_type: type[Space[Any]],
    *,
    as_space: Callable[[Any], Space[Any]],
    encode: Callable[[Any], Any],
    decode: Callable[[Any], Any],
) -> None:
    """Store the values of the custom `space_type`, and of its subclasses, as a built-in space's and not as pickles.

    `as_space(space)` gives the built-in space, `encode(value)` a member of it, and `decode(member)` the value again.
    Buffers, codecs and vector environments that already exist are not affected.
    """
    if not (isinstance(space_type, type) and issubclass(space_type, Space)):
        raise TypeError(f"register takes a subclass of gymnasium.Space, not {show(space_type)}")
    if space_type in _BUILT_IN or space_type is Space:
        raise ValueError(f"{space_type.__name__} is Gymnasium's own; register a subclass of it instead")
    registration = Registration(as_space, encode, decode)
    for name, function in registration._asdict().items():
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {show(function)}")
    registry[space_type] = registration


def leaves(space: Space[Any]) -> tuple[Leaf, ...]:
    """The leaves of `space`, depth first and in the order of its keys."""
    check_size(space)
    return tuple(_leaves(space, ()))


def _leaves(space: Space[Any], path: Path) -> Iterator[Leaf]:
    check(space, path, len(path))
    nested = children(space)
    if nested is not None:
        for key, child in nested.items():
            yield from _leaves(child, (*path, key))
    elif kind(space) in ARRAYS:
        yield Leaf(path, space, space.shape, space.dtype)
    else:
        yield Leaf(path, space, None, None)


def check(space: object, path: Path, depth: int) -> None:
    if not isinstance(space, Space):
        raise LayoutError(located(path, f"expected a Gymnasium space, got {show(space)}"))
    if depth > MAX_DEPTH:
        raise LayoutError(f"the space contains itself or is nested too deep; the limit is {MAX_DEPTH} levels")


def check_size(space: object) -> None:
    """It takes no longer than the space has distinct parts, however often each is repeated."""
    if _count_leaves(space, {}, 0) > MAX_LEAVES:
        raise LayoutError(
            f"the space has too many leaves; the limit is {MAX_LEAVES:,}, and one that repeats counts again"
        )


def _count_leaves(space: Any, counts: dict[int, int], depth: int) -> int:
    if type(space) in ARRAYS or depth > MAX_DEPTH:  # which `check` refuses
        return 1
    if id(space) not in counts:
        counts[id(space)] = 1  # it may contain itself
        counts[id(space)] = sum(_count_leaves(member, counts, depth + 1) for member in members_of(space)) or 1
    return counts[id(space)]


def members_of(space: Any) -> Iterable[Any]:
    if isinstance(space, (spaces.Dict, spaces.Tuple, spaces.OneOf)):
        return space.spaces.values() if isinstance(space.spaces, Mapping) else space.spaces
    return [getattr(space, name) for name in ("feature_space", "node_space", "edge_space") if hasattr(space, name)]


def kind(space: Space[Any]) -> type | None:
    """The built-in class that `space` is treated as, or None if it is custom."""
    cls = type(space)
    if cls in _BUILT_IN:
        return cls
    return None if _registration(cls) or _has_own_batching(cls) else _base(cls)


def children(space: Any) -> dict[Hashable, Space[Any]] | None:
    """The subspaces of a Dict or a Tuple by key, or None for a leaf."""
    match kind(space):
        case spaces.Dict:
            return dict(space.spaces)
        case spaces.Tuple:
            return dict(enumerate(space.spaces))
    return None


def map_leaves(function: Callable[[Any, Any], Any], space: Any, value: Any) -> Any:
    """`value`, with `function(leaf's space, leaf's value)` in place of each leaf's."""
    nested = children(space)
    if nested is None:
        return function(space, value)
    members = {key: map_leaves(function, member, value[key]) for key, member in nested.items()}
    return members if isinstance(space, spaces.Dict) else tuple(members.values())


def snapshot(space: Any, ordered_as: Any = None, leaves: Mapping[Path, Any] | None = None, path: Path = ()) -> Any:
    """`space` with copies of its Dicts and Tuples, so that later changes to their members do not show.

    The keys take their order from `ordered_as`, if that is given, which must nest in the same way. `leaves` has, by
    their paths, spaces to put in place of some leaves.
    """
    nested = children(space)
    if nested is None:
        return (leaves or {}).get(path, space)
    result = copy.copy(space)
    model = nested if ordered_as is None else children(ordered_as) or nested
    members = {key: snapshot(nested[key], like, leaves, (*path, key)) for key, like in model.items()}
    result.spaces = members if isinstance(space, spaces.Dict) else tuple(members.values())
    return result


def _base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in _BUILT_IN), None)


def _registration(cls: type) -> Registration | None:
    return next((registry[base] for base in cls.__mro__ if base in registry), None)


def _has_own_batching(cls: type) -> bool:
    base = _base(cls) or Space
    return any(function.dispatch(cls) is not function.dispatch(base) for function in _BATCHING)


def compile_space(space: Space[Any] | Tree) -> Tree:
    if isinstance(space, Tree):
        return space
    check_size(space)
    return Tree(_node(space, (), 0))


def _node(space: Any, path: Path, depth: int) -> Node:
    def tree(inner: Space[Any]) -> Tree:
        return Tree(_node(inner, path, depth + 1))

    check(space, path, depth)
    match kind(space):
        case spaces.Dict:
            return DictNode(list(space.spaces), [_node(s, (*path, key), depth + 1) for key, s in space.spaces.items()])
        case spaces.Tuple:
            return TupleNode([_node(s, (*path, i), depth + 1) for i, s in enumerate(space.spaces)])
        case spaces.Text:
            return TextLeaf()
        case spaces.Sequence:
            return (StackLeaf if space.stack else SequenceLeaf)(tree(space.feature_space))
        case spaces.OneOf:
            return OneOfLeaf([tree(option) for option in space.spaces])
        case spaces.Graph:
            return GraphLeaf(tree(space.node_space), None if space.edge_space is None else tree(space.edge_space))
        case None:
            own = space if _base(type(space)) or _has_own_batching(type(space)) else None  # else it batches as a tuple
            mapping = _registration(type(space))
            if mapping is None:
                return CustomLeaf(own)
            check_size(stored := mapping.as_space(space))
            return RegisteredLeaf(own, tree(stored), mapping.encode, mapping.decode)
    try:
        return ArrayLeaf(space.shape, space.dtype, isinstance(space, spaces.Discrete))
    except LayoutError as error:
        raise LayoutError(located(path, str(error))) from None
