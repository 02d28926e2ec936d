"""Whole vector environments in workers, as one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv

from spacecodec._engine import EnvIds, NumWorkers, Options, Setup, check_ids, sets_attribute
from spacecodec.vector._shards import OUTCOMES, ShardCollector, ShardDriver
from spacecodec.vector.base import arguments, calls
from spacecodec.vector.base.arguments import Ids
from spacecodec.vector.base.front_end import FrontEnd
from spacecodec.vector.base.layer import Env, layers
from spacecodec.vector.base.spaces import are_equal


class ConcatVectorEnv(FrontEnd, VectorEnv[Any, Any, Any]):
    """Steps whole vector environments, the *shards*, in worker processes, as one that has all their rows in order.

    The shards have one autoreset mode and equal spaces, and may differ in size. `shards` has each one's range of ids.
    `send`, `send_reset`, `recv`, `apply`, `set_attr` and `call_each` take the ids of whole shards.

    Args:
        vector_env_fns: Functions that each make a `gymnasium.vector.VectorEnv`. They run only where it will.

    The other arguments are those of `AsyncVectorEnv`, with a shard in the place of an environment.
    """

    _driver_class = ShardDriver

    def __init__(
        self,
        vector_env_fns: Sequence[Callable[[], Env]],
        *,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        max_concurrency: int | None = None,
        num_workers: NumWorkers = None,
        threads: bool = False,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        self._open(Options.among(locals(), env_fns=vector_env_fns), "same", AutoresetMode.NEXT_STEP)

    def _plan(self, options: Options, described: list[Any]) -> tuple[Setup, ShardCollector]:
        common, sizes, modes, self._why_no_masks, has_calls = zip(*described, strict=True)
        if None in modes:
            raise ValueError(
                f"Shard {modes.index(None)} does not say when it resets an environment whose episode has ended. "
                'Set its `metadata["autoreset_mode"]` to the `gymnasium.vector.AutoresetMode` that it follows.'
            )
        _require_same('metadata["autoreset_mode"]', [mode.value for mode in modes])
        _require_same("single_observation_space", [each.observation_space for each in common])
        _require_same("single_action_space", [each.action_space for each in common])
        self.shards = tuple(range(*ends) for ends in pairwise([0, *accumulate(sizes)]))
        self.num_envs, self.autoreset_mode, self._has_calls = sum(sizes), modes[0], all(has_calls)
        setup, _ = super()._plan(options, list(common))
        return setup._replace(outcomes=OUTCOMES, shards=self.shards), ShardCollector(self.shards)

    def _parts(self, env_ids: Ids, caller: str) -> tuple[Any, dict[int, slice], int]:
        """The shards of `env_ids`, each one's slice of those, and how many those are."""
        ids = self._engine.owners_of(check_ids(env_ids, self.num_envs), caller)
        ends = [0, *accumulate(len(self.shards[shard]) for shard in ids)]
        return ids, {shard: slice(*pair) for shard, pair in zip(ids, pairwise(ends), strict=True)}, ends[-1]

    def _reset_keywords(self, seed: Any, options: Any) -> dict[int, dict[str, Any]]:
        if not isinstance(options, Mapping) or "reset_mask" not in options:
            return self._send_reset_keywords(seed, options, None)
        options = dict(options)
        mask = arguments.checked_mask(options.pop("reset_mask"), self.num_envs)
        keywords = self._send_reset_keywords(seed, options, None)
        for shard, rows in enumerate(self.shards):
            if not (part := mask[rows.start : rows.stop]).any():
                del keywords[shard]
            elif not part.all():
                if reason := self._why_no_masks[shard]:
                    raise ValueError(f"The `reset_mask` splits shard {shard}, which has {rows}. {reason}")
                keywords[shard]["only_rows"] = part
        return keywords

    def _send_reset_keywords(self, seed: Any, options: Any, env_ids: Ids) -> dict[int, dict[str, Any]]:
        _, parts, count = self._parts(env_ids, "reset")
        if np.iterable(seed):
            clean = arguments.seeds_for(seed, range(count), "the number of environments")
            given = seed if isinstance(seed, np.ndarray) and not self._has_calls else clean  # ALE takes only arrays
            seeds: list[Any] = [None if set(clean[part]) == {None} else given[part] for part in parts.values()]
        else:
            seeds = [*arguments.seeds_for(seed, [self.shards[shard].start for shard in parts], "")]
        each = [options] * len(parts)
        if arguments.is_one_each(options):
            each = [_one_of(list(arguments.one_each("options", options, count))[part]) for part in parts.values()]
        keywords = arguments.send_reset_keywords(None, each, list(parts))
        return {shard: {**keywords[shard], "seed": own} for shard, own in zip(parts, seeds, strict=True)}

    def _start_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        each = [("call", (name, *args), kwargs)] * len(self.shards)
        self._engine.start_calls(_run_method, each, None, "call_async")

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The result of `call_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return tuple(chain(*super().call_wait(timeout)))

    def _call_each(self, function: Any, each: list[Any], ids: EnvIds, caller: str) -> tuple[Any, ...]:
        """By the shards' own method `caller`, which takes the name and then lists with an entry for each row."""
        ids, parts, _ = self._parts(ids, caller)
        columns = [list(zip(*each[part], strict=True)) for part in parts.values()]
        own: list[Any] = [(caller, (names[0], *map(list, lists)), {}) for names, *lists in columns]
        return tuple(chain(*self._engine.call(_run_method, own, ids, caller)))

    def _call_some(self, name: str, env_ids: Ids, caller: str) -> tuple[Any, ...]:
        """It runs in the whole of each shard that has any of `env_ids`."""
        rows, args = list(check_ids(env_ids, self.num_envs)), () if caller == "render" else (calls.allowed(name),)
        is_wanted = np.isin(np.arange(self.num_envs), rows)
        chosen = {shard: own for shard, own in enumerate(self.shards) if is_wanted[own.start : own.stop].any()}
        ids = check_ids(chosen, len(self.shards))
        values = chain(*self._engine.call(_run_method, [(caller, args, {})] * len(ids), ids, caller))
        return tuple(map(dict(zip(chain(*chosen.values()), values, strict=True)).__getitem__, rows))


def _require_same(name: str, each: Sequence[Any]) -> None:
    for shard, own in enumerate(each):
        if not are_equal(each[0], own):
            raise ValueError(f"Give all shards one `{name}`: shard 0 has {each[0]}, but shard {shard} has {own}.")


def _one_of(options: list[Any]) -> Any:
    if not all(own is options[0] or data_equivalence(own, options[0], exact=True) for own in options):
        raise ValueError("A shard takes one dict of `options` for all its environments, so their entries must be equal")
    return options[0]


def _name_set(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if method == "set_attr" else calls.set_by_method(args[0], args[1:], kwargs) if args else None


@sets_attribute(_name_set)
def _run_method(shard: Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    """A method that gives a value for each environment, or None. Gymnasium's wrappers do not pass all of them on."""
    holder = next((layer for layer in layers(shard) if hasattr(layer, name)), None)
    values = getattr(holder, name)(*args, **kwargs) if holder else ()
    if values is not None and len(values) != shard.num_envs:
        problem = f"{type(shard.unwrapped).__name__} has no `{name}` with a value for each environment"
        raise AttributeError(f"{problem}. Reach each shard as a whole with `apply(function)`.")
    return [None] * shard.num_envs if values is None else values
