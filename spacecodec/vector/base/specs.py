"""From the id of a registered environment to a function that makes it."""

from __future__ import annotations

import copy
import importlib
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec

from spacecodec.vector.base.arguments import EnvFn

Wrappers = Sequence[Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]]


def find_spec(id: str | EnvSpec) -> EnvSpec:
    if not isinstance(id, (str, EnvSpec)):
        raise gymnasium.error.Error(f"Invalid id type: {type(id)}. Expected `str` or `EnvSpec`")
    if isinstance(id, str) and not re.fullmatch(r"(\w[\w.]*:)?[^:]*", id):
        raise gymnasium.error.Error(f"Malformed id {id!r}: expected Env-v0 or module:Env-v0")
    # The public `gymnasium.spec` takes neither "module:Env-v0" nor an id without a version.
    return copy.deepcopy(_find_spec(id) if isinstance(id, str) else id)


def env_fn(id: str | EnvSpec, spec: EnvSpec, wrappers: Wrappers, kwargs: dict[str, Any], size: int = 0) -> EnvFn:
    """It carries the spec, so a worker needs no registration. With a `size`, it makes a shard of that many."""
    if (spec.vector_entry_point if size else spec.entry_point) is None:
        kind = "a vector entry point" if size else "an entry point"
        raise gymnasium.error.Error(f"Cannot make {spec.id}, because it doesn't have {kind} defined.")
    module = id.rpartition(":")[0] if isinstance(id, str) else ""
    return partial(_make, module, spec, wrappers, kwargs, size)


def _make(module: str, spec: EnvSpec, wrappers: Any, kwargs: dict[str, Any], size: int) -> Any:
    if module:
        importlib.import_module(module)
    try:
        if size:
            return gymnasium.make_vec(spec, size, "vector_entry_point", wrappers=wrappers, **kwargs)
        env = gymnasium.make(spec, **kwargs)
    except TypeError as error:
        from spacecodec.vector import AsyncVectorEnv  # which is built on this folder

        for name in kwargs.keys() & inspect.signature(AsyncVectorEnv).parameters:
            if f"unexpected keyword argument '{name}'" in str(error):
                advice = f"vector_kwargs={{{name!r}: {kwargs[name]!r}}}"
                raise TypeError(f"`{name}` went to {spec.id}, which does not take it. Pass {advice}.") from error
        raise
    for wrapper in wrappers:
        env = wrapper(env)
    return env
