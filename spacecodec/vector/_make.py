"""`gymnasium.make_vec` in async mode, on our class."""

from __future__ import annotations

import copy
from typing import Any

from gymnasium.envs.registration import EnvSpec, VectorizeMode

from spacecodec.vector._async_env import AsyncVectorEnv
from spacecodec.vector.base.specs import Wrappers, env_fn, find_spec


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: str | VectorizeMode | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Wrappers | None = (),
    **env_kwargs: Any,
) -> AsyncVectorEnv:
    """`num_envs` copies of the registered environment whose name or spec is `id`, each inside `wrappers`.

    `vector_kwargs` go to `AsyncVectorEnv`, and other keywords to `gymnasium.make`. The `spec` of the result makes
    the same again; as in Gymnasium, what such a spec records wins over `num_envs`, `wrappers` and `vector_kwargs`.
    `vectorization_mode` can only be "async".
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
