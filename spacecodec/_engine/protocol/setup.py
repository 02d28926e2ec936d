"""What a worker learns from the engine before its first request, and what it tells the engine."""

from __future__ import annotations

from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from spacecodec._codec.node import Tree


class Description(NamedTuple):
    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class Setup(NamedTuple):
    """The trees are compiled in the parent, so a worker needs none of the parent's registrations."""

    observations: Tree
    actions: Tree
    autoreset_mode: AutoresetMode
    batch_infos: bool
    is_local: bool
    seeds: dict[int, int | None]
    """The environments that replace lost ones, each with a seed for its first reset."""
