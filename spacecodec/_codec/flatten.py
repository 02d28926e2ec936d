"""Batches as flat arrays, for networks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike, NDArray

from spacecodec._codec.compile import ARRAYS, check, check_size, children, kind
from spacecodec._codec.messages import Path, located, misfit, show
from spacecodec._codec.node import normalize_keys, resolve
from spacecodec._codec.segments import ArraySegment, OneHotSegment, RowSegment, Segment, fill
from spacecodec._wire.tensors import to_numpy
from spacecodec.errors import LayoutError

Keys = Iterable[Hashable] | None


def flatten_batch(
    space: Space[Any], batch: Any, batch_dims: int = 1, *, keys: Keys = None, one_hot: bool = True
) -> NDArray[Any]:
    """`batch` as one array whose last axis has what `gymnasium.spaces.flatten` gives for each value.

    `batch_dims` is how many leading axes the batch has: 1 gives `(n, total)`, and 2 gives `(T, N, total)`.
    `keys` picks top-level keys or paths, in the order given. With `one_hot=False` discrete values stay numbers.
    """
    return FlatForm(space, keys, one_hot).flatten(batch, batch_dims)


def unflatten_batch(space: Space[Any], flat: ArrayLike, *, keys: Keys = None, one_hot: bool = True) -> Any:
    """The inverse of `flatten_batch`, with the leading axes that `flat` has.

    What `keys` leaves out is absent from a dict, and None in a tuple.
    """
    return FlatForm(space, keys, one_hot).unflatten(flat)


class FlatForm:
    """Which columns hold which leaf."""

    def __init__(self, space: Space[Any], keys: Keys, one_hot: bool) -> None:
        check(space, (), 0)
        check_size(space)
        self._space, self._one_hot = space, one_hot
        self._segments: list[Segment] = []
        self._tuples: dict[Path, int] = {}
        chosen = self._keys = normalize_keys(keys)
        parts = [((), space)] if chosen is None else resolve(space, chosen, children)
        dtype = _promote([self._add(*part) for part in parts])
        if dtype is None:
            raise LayoutError("there is nothing to flatten: the space or `keys` is empty")
        if chosen and len({segment.path for segment in self._segments}) < len(self._segments):
            raise LayoutError(f"the keys {list(chosen)} pick a part of the space twice")
        self._dtype = dtype
        self._width = sum(segment.width for segment in self._segments)

    def _add(self, path: Path, space: Space[Any]) -> np.dtype[Any] | None:
        """Add the segments of `space`, and return their dtype. It is promoted level by level, as Gymnasium does."""
        check(space, path, len(path))
        nested = children(space)
        if nested is not None and not _has_own_form(space):
            if isinstance(space, spaces.Tuple):
                self._tuples[path] = len(nested)
            return _promote([self._add((*path, key), child) for key, child in nested.items()])
        self._segments.append(_segment(path, space, self._one_hot))
        return self._segments[-1].dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatForm, (self._space, self._keys, self._one_hot)

    def paths(self) -> list[Path]:
        """Those of the leaves, in the order of their columns."""
        return [segment.path for segment in self._segments]

    def flat_space(self) -> spaces.Box:
        lows, highs = zip(*(segment.bounds() for segment in self._segments), strict=True)
        low, high = (np.concatenate(bounds, dtype=self._dtype, casting="unsafe") for bounds in (lows, highs))
        return spaces.Box(low, high, dtype=self._dtype.type)

    def flatten(self, batch: Any, batch_dims: int = 1) -> NDArray[Any]:
        return fill(self._segments, self._tuples, batch, batch_dims, self._width, self._dtype)

    def unflatten(self, flat: ArrayLike) -> Any:
        array = to_numpy(flat)
        if array.ndim < 2 or array.shape[-1] != self._width:
            advice = "Give it a leading axis" if array.ndim < 2 else "Pass the keywords that flatten_batch had"
            raise misfit((), f"shape (n, ..., {self._width})", str(array.shape), advice)
        parts, start = {}, 0
        for segment in self._segments:
            parts[segment.path] = segment.restore(array[..., start : start + segment.width], array.shape[:-1])
            start += segment.width
        return assemble(self._space, (), parts)


def _promote(dtypes: list[np.dtype[Any] | None]) -> np.dtype[Any] | None:
    known = {dtype for dtype in dtypes if dtype is not None}
    return np.result_type(*known) if known else None


def _has_own_form(space: Space[Any]) -> bool:
    base = kind(space)
    return base is not type(space) and spaces.flatten.dispatch(type(space)) is not spaces.flatten.dispatch(
        base or Space
    )


def _segment(path: Path, space: Space[Any], one_hot: bool) -> Segment:
    base = kind(space)
    if base in ARRAYS and not _has_own_form(space):
        is_discrete = base in (spaces.Discrete, spaces.MultiDiscrete)
        return (OneHotSegment if is_discrete and one_hot else ArraySegment)(path, space)
    try:
        is_flat = isinstance(spaces.flatten_space(space), spaces.Box)
    except (NotImplementedError, ValueError):
        is_flat = False
    if not is_flat:
        raise LayoutError(located(path, f"{show(space)} has no flat form. Leave it out with keys=."))
    return RowSegment(path, space)


def assemble(space: Space[Any], path: Path, parts: dict[Path, Any]) -> Any:
    """`parts`, nested as `space` is. What they leave out is absent from a dict, and None in a tuple."""
    nested = children(space)
    if nested is None or path in parts:
        return parts.get(path)
    members = {key: assemble(child, (*path, key), parts) for key, child in nested.items()}
    picked = {key: member for key, member in members.items() if member is not None}
    if members and not picked:
        return None
    return picked if isinstance(space, spaces.Dict) else tuple(members.values())
