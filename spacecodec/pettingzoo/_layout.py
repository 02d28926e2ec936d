"""What the driver writes and the collector reads.

Whatever describes an observation lies beside it in the engine's, under keys that no agent may have. The engine keeps
each environment's last observation, so a partial reset and a restart have those parts too.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from spacecodec._codec.compile import kind

INFO_KEYS = ("present", "acting", "done", "state", "final_obs", "final_info", "restarted")


def by_agent(agents: list[Hashable], space_of: Any) -> spaces.Dict:
    return spaces.Dict([(agent, space_of(agent)) for agent in agents])  # type: ignore[misc]  # a dict would be sorted


def observation_layout(agents: spaces.Dict, state: Space[Any] | None) -> spaces.Dict:
    """ "present" has the rows of _layout.pxd's Roster."""
    extras = [("present", _booleans(5, len(agents))), ("done", _booleans())]
    return spaces.Dict([*agents.items(), *extras, *([] if state is None else [("state", state)])])


def outcome_layout(count: int) -> Space[Any]:
    """The rewards, the rows of _layout.pxd's Flags, and whether the episode has ended."""
    return spaces.Tuple([spaces.Box(-np.inf, np.inf, (count,), np.float64), _booleans(5, count), _booleans()])


def as_member(space: Any, blank: Any) -> Any:
    """A leaf's `blank`, but the first member of a discrete space where 0 is none, as that has no one-hot form."""
    if kind(space) not in (spaces.Discrete, spaces.MultiDiscrete):
        return blank
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.where((space.start <= 0) & (space.start + (sizes - 1) >= 0), blank, space.start)


def _booleans(*shape: int) -> Space[Any]:
    dtype: Any = np.bool_
    return spaces.Box(0, 1, shape, dtype)
