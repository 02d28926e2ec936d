"""`gymnasium.make_vec`, on our classes."""

from __future__ import annotations

import copy
from typing import Any, Literal, overload

from gymnasium.envs.registration import EnvSpec, VectorizeMode

from spacecodec._engine import count, count_workers
from spacecodec.vector._async_env import AsyncVectorEnv
from spacecodec.vector._concat import ConcatVectorEnv
from spacecodec.vector.base.specs import Wrappers, env_fn, find_spec

SHARDED = VectorizeMode.VECTOR_ENTRY_POINT.value


@overload
def make_vec(
    id: str | EnvSpec,
    num_envs: int,
    vectorization_mode: Literal["vector_entry_point", VectorizeMode.VECTOR_ENTRY_POINT],
    vector_kwargs: dict[str, Any] | None = None,
    **env_kwargs: Any,
) -> ConcatVectorEnv: ...
@overload
def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: str | VectorizeMode | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Wrappers | None = (),
    **env_kwargs: Any,
) -> AsyncVectorEnv: ...
def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: str | VectorizeMode | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Wrappers | None = (),
    **env_kwargs: Any,
) -> AsyncVectorEnv | ConcatVectorEnv:
    """`num_envs` copies of the registered environment whose name or spec is `id`, each inside `wrappers`.

    `vector_kwargs` go to `AsyncVectorEnv`, and other keywords to `gymnasium.make`. The `spec` of the result makes
    the same again; as in Gymnasium, what such a spec records wins over `num_envs`, `wrappers` and `vector_kwargs`.

    `vectorization_mode` is "async", or "vector_entry_point" for a `ConcatVectorEnv` of the environment's batched form,
    with a shard for each of `num_workers`, or of the cores.
    """
    spec = find_spec(id)
    kwargs, spec.kwargs = spec.kwargs, {}
    num_envs = kwargs.pop("num_envs", num_envs)
    wrappers = kwargs.pop("wrappers", wrappers) or ()
    was_sharded = kwargs.pop("vectorization_mode", None) == SHARDED and "vector_kwargs" in kwargs  # by us
    vector_kwargs = kwargs.pop("vector_kwargs", vector_kwargs) or {}
    mode = SHARDED if was_sharded else getattr(vectorization_mode, "value", vectorization_mode) or "async"
    kwargs.update(env_kwargs)

    envs: AsyncVectorEnv | ConcatVectorEnv
    if mode == "async":
        envs = AsyncVectorEnv([env_fn(id, spec, wrappers, kwargs)] * num_envs, **vector_kwargs)
    elif mode == SHARDED:
        given = vector_kwargs.get("num_workers")
        vector_kwargs = {**vector_kwargs, "num_workers": count_workers("auto" if given is None else given)}
        shards = min(vector_kwargs["num_workers"] or 1, count("num_envs", num_envs, 1))
        fns: list[Any] = [env_fn(id, spec, wrappers, kwargs, len(range(i, num_envs, shards))) for i in range(shards)]
        envs = ConcatVectorEnv(fns, **vector_kwargs)
    else:
        raise ValueError(f"spacecodec's make_vec is 'async' or {SHARDED!r}; for {mode!r}, use gymnasium.make_vec")
    recorded = {"num_envs": num_envs != 1 and num_envs, "vector_kwargs": vector_kwargs, "wrappers": wrappers}
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs = {**kwargs, "vectorization_mode": mode, **{k: v for k, v in recorded.items() if v}}
    return envs
