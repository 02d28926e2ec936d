"""A `VecEnv`'s calls: their indices, in the parent, and what they run in an environment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from spacecodec.vector.base.calls import layers_of, may_set_attribute


def chosen(indices: Any, num_envs: int) -> list[int]:
    given: Any = range(num_envs) if indices is None else [indices] if isinstance(indices, Integral) else indices
    ids = [int(index + num_envs if index < 0 else index) for index in given]
    if not all(0 <= env_id < num_envs for env_id in ids):
        raise IndexError(f"indices={indices} is out of range for {num_envs} environments")
    return ids


def once_each(ids: list[int], call: Callable[[list[int]], Sequence[Any]]) -> list[Any]:
    """The results of `call`, which takes an environment only once at a time."""
    return list(call(ids)) if len(set(ids)) == len(ids) else [call([env_id])[0] for env_id in ids]


def get_attr(env: Any, name: str) -> Any:
    return layers_of(env).get_wrapper_attr(name)


def has_attr(env: Any, name: str) -> bool:
    try:
        get_attr(env, name)
    except AttributeError:
        return False
    return True


@may_set_attribute
def env_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return get_attr(env, name)(*args, **kwargs)
