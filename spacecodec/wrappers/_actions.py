"""Actions brought within the bounds of their Boxes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import InvalidBound

from spacecodec._codec.compile import Leaf, kind, leaves, snapshot
from spacecodec._codec.messages import located, show
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._checks import is_floating, require_any
from spacecodec.wrappers._numbers import BoxActions, Clip
from spacecodec.wrappers._wrapper import Wrapper

_NESTS: tuple[type[Any], ...] = (Mapping, tuple)


class _BoxWrapper(Wrapper):
    def _map_boxes(self, mapped: Mapping[Any, tuple[spaces.Box, Any]]) -> None:
        """`mapped` has, by path, the space that a leaf's actions now come from and the function that converts them."""
        inner = self.env.single_action_space
        self.single_action_space = snapshot(inner, leaves={path: box for path, (box, _) in mapped.items()})
        # Where the space is unchanged, Gymnasium's writes into the caller's array, so its dtype is what goes on.
        functions = {path: function for path, (_, function) in mapped.items()}
        self._convert = BoxActions(inner, functions, keeps_dtype=self.single_action_space == inner)

    def actions(self, actions: Any) -> Any:
        """A batch of actions, clipped or rescaled to the bounds that the environments expect."""
        return self._convert(actions)


class ClipAction(_BoxWrapper):
    """Clips actions to the bounds of their Box, or of each Box in a nested space. Those Boxes become unbounded."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space = env.single_action_space
        boxes = [leaf for leaf in leaves(space) if kind(leaf.space) is spaces.Box and leaf.dtype != np.bool_]
        self._map_boxes(
            {leaf.path: _clipped(leaf.space) for leaf in require_any(boxes, self, space, "Box action space")}
        )


def _clipped(box: Any) -> tuple[spaces.Box, Clip]:
    low, high = (0, np.iinfo(box.dtype).max) if box.dtype.kind == "u" else (-np.inf, np.inf)
    return spaces.Box(low, high, box.shape, box.dtype), Clip(box.low, box.high)


class RescaleAction(_BoxWrapper):
    """Takes actions between `min_action` and `max_action`, and maps them linearly onto the bounds of their Box.

    In a nested space it maps each Box of floats. A bound is then one for all of them, or nests as the space does.
    """

    def __init__(self, env: Env, min_action: Any, max_action: Any) -> None:
        super().__init__(env)
        space = env.single_action_space
        boxes = require_any(list(filter(is_floating, leaves(space))), self, space, "Box action space of floats")
        self._map_boxes({leaf.path: _rescaled(leaf, min_action, max_action) for leaf in boxes})


def _rescaled(leaf: Leaf, min_action: Any, max_action: Any) -> tuple[spaces.Box, Any]:
    low, high = _bound("min_action", min_action, leaf), _bound("max_action", max_action, leaf)
    if (low == high).any():
        raise InvalidBound(located(leaf.path, f"`min_action` must be less than `max_action`, got {low} and {high}"))
    stand_in = gymnasium.Env[Any, Any]()
    box: Any = leaf.space
    is_fixed = box.low == box.high  # Gymnasium would divide by its range
    stand_in.action_space = spaces.Box(np.where(is_fixed, 0, box.low), np.where(is_fixed, 1, box.high), dtype=box.dtype)
    try:
        single: Any = gymnasium.wrappers.RescaleAction(stand_in, low, high)
    except (ValueError, AssertionError) as error:
        raise ValueError(located(leaf.path, f"cannot map {low} and {high} onto {leaf.space}. {error}")) from error
    rescale = single.func  # which is arithmetic that takes a batch as it does one action
    return single.action_space, (lambda rows: np.where(is_fixed, box.low, rescale(rows))) if is_fixed.any() else rescale


def _bound(name: str, given: Any, leaf: Leaf) -> Any:
    bound = given
    try:
        for key in leaf.path:
            bound = bound[key] if isinstance(bound, _NESTS) else bound
    except (LookupError, TypeError):
        raise ValueError(located(leaf.path, f"`{name}` has no bound for this Box: {show(given)}")) from None
    array = to_numpy(bound)
    if array.dtype.kind not in "iuf":
        raise TypeError(located(leaf.path, f"`{name}` must be a number or an array of them, got {show(bound)}"))
    if array.shape not in ((), leaf.shape):
        raise ValueError(located(leaf.path, f"`{name}` must be a number or of shape {leaf.shape}, got {array.shape}"))
    return np.full(leaf.shape or (), array)
