"""The spaces of a vector environment, from those of its environments."""

from __future__ import annotations

from typing import Any, NamedTuple

from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from spacecodec._codec.compile import children, compile_space

ObservationMode = str | tuple[Space[Any], Space[Any]]


class Description(NamedTuple):
    """What a worker tells the parent of an environment."""

    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    state_space: Space[Any] | None = None


def check_observation_mode(mode: object) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(
                f"Expected both elements of observation_mode to be Spaces, got {type(mode[0])} and {type(mode[1])}"
            )
    elif mode not in ("same", "different"):
        raise ValueError(
            "Invalid `observation_mode`, expected: 'same' or 'different' or tuple of single and batch observation "
            f"space, actual got {mode}"
        )


def observation_spaces(each: list[Space[Any]], mode: ObservationMode, num_envs: int) -> tuple[Space[Any], Space[Any]]:
    """The batched space and the single one."""
    if isinstance(mode, tuple):
        return mode
    return batch_space(each[0], num_envs) if mode == "same" else batch_differing_spaces(each), each[0]


def mismatch(described: list[Description], mode: ObservationMode, single: Space[Any]) -> str | None:
    """Why the environments' spaces do not go together, if they do not."""
    observations, actions = [each.observation_space for each in described], [each.action_space for each in described]
    advice = "With the same shapes and dtypes, observation_mode='different' allows that."
    text = _unequal(observations, "observation", advice) if mode == "same" else _unlike(single, observations)
    return text or _unequal(actions, "action", "To batch actions, they must be equal.")


def _unequal(each: list[Space[Any]], role: str, advice: str) -> str | None:
    for env_id, space in enumerate(each):
        if env_id and space is not each[env_id - 1] and not are_equal(each[0], space):
            return (
                f"The {role} spaces differ: environment 0 has {each[0]}, but environment {env_id} has {space}. {advice}"
            )
    return None


def _unlike(single: Space[Any], each: list[Space[Any]]) -> str | None:
    fingerprint = compile_space(single).fingerprint
    for env_id, space in enumerate(each):
        if compile_space(space).fingerprint != fingerprint:
            return (
                f"The observation spaces do not share a common shape and dtype: environment {env_id} has {space}, "
                f"which cannot be batched as {single}."
            )
    return None


def defines_equality(value: object) -> bool:
    return any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])


def are_equal(one: Any, other: Any) -> bool:
    """`==`, except that custom spaces which do not define it are compared by class."""
    if (type(one) is type(other) is spaces.Box and _bounds(one) == _bounds(other)) or one == other:
        return True
    if type(one) is not type(other):
        return False
    if not defines_equality(one):
        return True
    mine, theirs = _members(one), _members(other)
    return bool(mine) and mine.keys() == theirs.keys() and all(are_equal(mine[key], theirs[key]) for key in mine)


def _bounds(box: spaces.Box) -> tuple[Any, ...]:
    """These compare much sooner than the Boxes do."""
    return box.dtype, box.shape, box.low.tobytes(), box.high.tobytes()


def _members(space: Any) -> dict[Any, Any]:
    match space:
        case spaces.Sequence():
            return {space.stack: space.feature_space}
        case spaces.OneOf():
            return dict(enumerate(space.spaces))
        case spaces.Graph():
            return {"nodes": space.node_space, "edges": space.edge_space}
    return (isinstance(space, Space) and children(space)) or {}
