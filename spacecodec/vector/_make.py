"""`gymnasium.make_vec` in async mode, on our class."""

from __future__ import annotations

import copy
import importlib
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode, _find_spec

from spacecodec.vector._arguments import EnvFn
from spacecodec.vector._async_env import AsyncVectorEnv

Wrappers = Sequence[Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: str | VectorizeMode | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Wrappers | None = (),
    **env_kwargs: Any,
) -> AsyncVectorEnv:
    """`num_envs` copies of a registered environment, each inside `wrappers`. `id` is its name or its spec.

    `vector_kwargs` go to `AsyncVectorEnv`, and other keywords to `gymnasium.make`. The `spec` of the result makes
    the same again; as in Gymnasium, what such a spec records wins over `num_envs`, `wrappers` and `vector_kwargs`.
    """
    spec = find_spec(id)
    kwargs, spec.kwargs = spec.kwargs, {}
    num_envs = kwargs.pop("num_envs", num_envs)
    wrappers = kwargs.pop("wrappers", wrappers) or ()
    vector_kwargs = kwargs.pop("vector_kwargs", vector_kwargs) or {}
    kwargs.pop("vectorization_mode", None)
    mode = vectorization_mode or "async"
    if getattr(mode, "value", mode) != "async":
        raise ValueError(f"spacecodec's make_vec is always async; for {mode!r}, use gymnasium.make_vec")
    kwargs.update(env_kwargs)

    envs = AsyncVectorEnv([env_fn(id, spec, wrappers, kwargs)] * num_envs, **vector_kwargs)
    recorded = {"num_envs": num_envs != 1 and num_envs, "vector_kwargs": vector_kwargs, "wrappers": wrappers}
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs = {**kwargs, "vectorization_mode": "async", **{k: v for k, v in recorded.items() if v}}
    return envs


def find_spec(id: str | EnvSpec) -> EnvSpec:
    if not isinstance(id, (str, EnvSpec)):
        raise gymnasium.error.Error(f"Invalid id type: {type(id)}. Expected `str` or `EnvSpec`")
    if isinstance(id, str) and not re.fullmatch(r"(\w[\w.]*:)?[^:]*", id):
        raise gymnasium.error.Error(f"Malformed id {id!r}: expected Env-v0 or module:Env-v0")
    # The public `gymnasium.spec` takes neither "module:Env-v0" nor an id without a version.
    spec = _find_spec(id) if isinstance(id, str) else id
    if spec.entry_point is None:
        raise gymnasium.error.Error(f"Cannot make {spec.id}, because it doesn't have an entry point defined.")
    return copy.deepcopy(spec)


def env_fn(id: str | EnvSpec, spec: EnvSpec, wrappers: Wrappers, kwargs: dict[str, Any]) -> EnvFn:
    """It carries the spec, so a worker needs no registration."""
    module = id.rpartition(":")[0] if isinstance(id, str) else ""
    return partial(_make, module, spec, wrappers, kwargs)


def _make(module: str, spec: EnvSpec, wrappers: Wrappers, kwargs: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    if module:
        importlib.import_module(module)
    try:
        env = gymnasium.make(spec, **kwargs)
    except TypeError as error:
        for name in kwargs.keys() & inspect.signature(AsyncVectorEnv).parameters:
            if f"unexpected keyword argument '{name}'" in str(error):
                advice = f"vector_kwargs={{{name!r}: {kwargs[name]!r}}}"
                raise TypeError(f"`{name}` went to {spec.id}, which does not take it. Pass {advice}.") from error
        raise
    for wrapper in wrappers:
        env = wrapper(env)
    return env
