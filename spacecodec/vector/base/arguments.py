"""Checks of the caller's arguments. All run before anything is started, so a mistake changes nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeGuard

import gymnasium
import numpy as np

from spacecodec._codec.messages import show
from spacecodec._engine import count
from spacecodec._wire.tensors import is_tensor

EnvFn = Callable[[], gymnasium.Env[Any, Any]]
Seed = int | np.integer[Any] | Sequence[int | None] | np.ndarray[Any, Any] | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Ids = Iterable[int] | None


def batch_size(value: object) -> int | None:
    if value is None:
        return None
    if np.iterable(value):
        raise ValueError(f"`batch_size` must be an integer, got {show(value)}. For certain ones, pass `env_ids=`.")
    return count("batch_size", value, 0)


def refuse_worker(worker: object) -> None:
    if worker is not None:
        raise ValueError(
            "A custom `worker` cannot work here: spacecodec's worker loop is compiled and has its own protocol. "
            "Put that logic in a gymnasium.Wrapper, or choose an `autoreset_mode`."
        )


def one_each(name: str, values: Sequence[Any], expected: int) -> Sequence[Any]:
    if len(values) != expected:
        raise ValueError(f"`{name}` must have one entry for each of the {expected} environments, got {len(values)}")
    return values


def reset_keywords(seed: Seed, options: ResetOptions, num_envs: int) -> dict[int, dict[str, Any]]:
    """The arguments of `reset` for each environment that is to be reset."""
    chosen: Iterable[int] = range(num_envs)
    if isinstance(options, Mapping) and "reset_mask" in options:
        chosen = np.flatnonzero(checked_mask(options["reset_mask"], num_envs)).tolist()
        options = {key: value for key, value in options.items() if key != "reset_mask"}
    keywords = _keywords(seed, options, range(num_envs), "num_envs")
    if _has_mask(keywords):
        raise ValueError(
            "`reset_mask` cannot be in a list of options, where each entry goes to one environment. "
            'It goes in one dict for all: reset(options={"reset_mask": mask, ...})'
        )
    return {env_id: keywords[env_id] for env_id in chosen}


def send_reset_keywords(seed: Seed, options: ResetOptions, env_ids: Sequence[int]) -> dict[int, dict[str, Any]]:
    """The same for `send_reset`, where a list has an entry for each of `env_ids`."""
    keywords = _keywords(seed, options, env_ids, "len(env_ids)")
    if _has_mask(keywords):
        raise ValueError("`send_reset` takes no `reset_mask`. It takes ids: send_reset(np.flatnonzero(mask))")
    return keywords


def _keywords(seed: Seed, options: ResetOptions, env_ids: Sequence[int], counted: str) -> dict[int, dict[str, Any]]:
    seeds, size = seeds_for(seed, env_ids, counted), len(env_ids)
    each = one_each("options", options, size) if is_one_each(options) else [options] * size
    return {env_id: {"seed": seeds[row], "options": each[row]} for row, env_id in enumerate(env_ids)}


def is_one_each(options: Any) -> TypeGuard[Sequence[Any]]:
    """Other containers count only if they hold dicts, as what `rng.choice(tasks, n)` returns does."""
    if isinstance(options, deque) or (isinstance(options, np.ndarray) and options.ndim == 1):
        return len(options) > 0 and all(own is None or isinstance(own, Mapping) for own in options)
    return isinstance(options, (list, tuple))


def _has_mask(keywords: dict[int, dict[str, Any]]) -> bool:
    return any(isinstance(own["options"], Mapping) and "reset_mask" in own["options"] for own in keywords.values())


def seeds_for(seed: Any, env_ids: Sequence[int], counted: str) -> list[int | None]:
    if seed is None:
        return [None] * len(env_ids)
    if isinstance(seed, np.ndarray) or is_tensor(seed):
        seed = seed.tolist()
    if isinstance(seed, Integral):
        return [int(seed) + env_id for env_id in env_ids]
    if not isinstance(seed, Sequence) or isinstance(seed, str):
        raise TypeError(f"`seed` must be an integer, a list of them or None, got {show(seed)}")
    if len(seed) != len(env_ids):
        raise ValueError(
            f"If seeds are passed as a list the length must match {counted}={len(env_ids)} but got length={len(seed)}."
        )
    return [int(own) if isinstance(own, Integral) else own for own in seed]


def checked_mask(mask: object, num_envs: int) -> np.ndarray[Any, Any]:
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape `({num_envs},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}")
    return mask
