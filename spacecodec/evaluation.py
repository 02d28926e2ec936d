"""Playing seeded episodes with a policy, through a stack of wrappers that learns nothing from them."""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import chain, islice
from multiprocessing import TimeoutError
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import AlreadyPendingCallError
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import show, with_advice
from spacecodec._codec.take import map_rows
from spacecodec._engine import RowKind, count
from spacecodec._os.clock import now
from spacecodec._wire.tensors import is_torch, to_numpy
from spacecodec.errors import EncodeError
from spacecodec.vector.base.front_end import FrontEnd
from spacecodec.vector.base.layer import Env, every_layer, has_own_flag, obstacle
from spacecodec.vector.base.statistics import held_statistics
from spacecodec.vector.base.steps import pick_rows, unbatched
from spacecodec.wrappers import Wrapper

__all__ = ["Episodes", "evaluate"]

SLOW_RESET = 0.05
"""Quicker resets are waited for, so that a seeded policy that draws random numbers gets the same batches every time."""
QUIET_SECONDS = 2
"""Before any progress is shown, and the most that an error waits for pending resets."""
_RECORDS = ("return_queue", "length_queue", "time_queue", "episode_count")


class Episodes(NamedTuple):
    """What `evaluate` has played, in the order of the seeds: the `returns`, the `lengths` and the last `infos`.

    The returns of PettingZoo environments are a dict by agent.
    """

    returns: Any
    lengths: NDArray[np.int64]
    infos: list[dict[str, Any]]


def evaluate(envs: Env, policy: Callable[..., Any], episodes: int, *, seed: int = 0) -> Episodes:
    """Play `episodes` episodes, the `i`th from `seed + i`, and return the sums of the environments' own rewards.

    `policy(observations)` returns the actions for a batch, which always has a row for each environment. If it has an
    argument `is_first`, that says which rows open an episode. No wrapper learns or records anything meanwhile.
    """
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"`evaluate` needs a vector environment, got {show(envs)}")
    seed, base = count("seed", seed, 0), envs.unwrapped
    seeds = range(seed, seed + count("episodes", episodes, 0))
    if len(getattr(base, "pending_ids", ())):
        raise AlreadyPendingCallError("`evaluate` needs all environments idle: `recv` what is pending.", "step")
    can_send = isinstance(base, FrontEnd) and len(base.env_fns) == base.num_envs
    with _unlearning(envs) as (top, tally):
        player = _Player(top, tally, policy, seeds)
        try:
            player.play_as_they_end() if can_send and not obstacle(top, "recv") else player.play_in_rounds()
        except Exception:
            deadline = now() + QUIET_SECONDS  # after which a `reset` may replace what is pending
            while can_send and not top.closed and len(base.pending_ids) and (left := deadline - now()) > 0:  # type: ignore[attr-defined]
                with suppress(Exception):
                    base.recv(timeout=left)  # type: ignore[attr-defined]
            raise
        finally:
            player.show_progress(is_last=True)
    returns, lengths, infos = ([player.played[each][part] for each in seeds] for part in range(3))
    by_agent = {agent: np.array([own[agent] for own in returns]) for agent in getattr(base, "possible_agents", ())}
    return Episodes(by_agent or np.array(returns, np.float64), np.array(lengths, np.int64), infos)


class _Tally(Wrapper):
    """Stands beneath all wrappers, and sums each environment's rewards, by agent or under None."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.sums: dict[Any, Any] = {}

    def rewards(self, rewards: Any) -> Any:
        for key, batch in rewards.items() if isinstance(rewards, dict) else [(None, rewards)]:
            batch = to_numpy(batch)
            if key not in self.sums or self.sums[key].ndim < batch.ndim:  # resets have no vectors until steps do
                self.sums[key] = np.zeros((self.num_envs, *batch.shape[1:]))
            self.sums[key][self.env_ids] += batch
        return rewards

    def infos(self, infos: dict[str, Any]) -> dict[str, Any]:
        self.latest = dict(infos)  # Gymnasium's wrappers add to it in place
        return infos

    def take(self, env_id: int) -> Any:
        sums = {key: own[env_id].copy() for key, own in self.sums.items()}
        for own in self.sums.values():
            own[env_id] = 0
        return sums.get(None, sums)


@contextmanager
def _unlearning(envs: Env) -> Iterator[tuple[Any, _Tally]]:
    """The stack with a tally in it, and with copies in place of all that it would change."""
    *wrappers, bottom = every_layer(envs)
    tally = _Tally(bottom)
    with ExitStack() as undo:

        def swap(layer: Any, name: str, value: Any) -> None:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        for layer in wrappers:
            for name in {*held_statistics(layer), *vars(layer).keys() & _RECORDS}:
                swap(layer, name, deepcopy(getattr(layer, name)))
            if has_own_flag(layer):
                swap(layer, "update_running_mean", False)
            if hasattr(type(layer), "_paused"):
                undo.enter_context(layer._paused())
        if wrappers:
            swap(wrappers[-1], "env" if isinstance(wrappers[-1], VectorWrapper) else "envs", tally)
        yield envs if wrappers else tally, tally


class _Player:
    def __init__(self, envs: Any, tally: _Tally, policy: Callable[..., Any], seeds: range) -> None:
        self._envs, self._tally, self._policy, self._seeds = envs, tally, policy, seeds
        self._wants_is_first = self._has_slow_resets = self._has_reported = False
        with suppress(ValueError):  # a built-in function may have no signature
            self._wants_is_first = "is_first" in inspect.signature(getattr(policy, "forward", policy)).parameters
        self._size = envs.num_envs // tally.num_envs
        """How many rows an environment has, as in AgentsAsEnvs."""
        self._queue, self._seed_of = deque(seeds), dict[int, int]()
        self._lengths, self._next_report = np.zeros(tally.num_envs, np.int64), now() + QUIET_SECONDS
        self.played: dict[int, tuple[Any, ...]] = {}
        """By seed, the return, the length and the last info."""

    def play_as_they_end(self) -> None:
        """Those that are in an episode step together, as a recurrent policy needs. Slow resets run beside that."""
        envs, size = self._envs, self._envs.num_envs
        observations, actions = compile_space(envs.single_observation_space), compile_space(envs.single_action_space)
        ids = np.arange(0)  # who is in an episode
        parts: list[tuple[Any, Any]] = []  # the latest batches, with their ids
        self._reset(range(size))
        while self._seed_of:
            if len(ids) < len(self._seed_of) and (resets := self._receive_resets(ids)):
                ids, parts = np.sort(np.append(ids, resets.env_ids)), [*parts, (resets.observations, resets.env_ids)]
            if len(parts) == 1 and len(ids) == size:
                chosen = self._act(parts[0][0])
            else:
                rows, start = np.zeros(size, np.intp), 0  # any row will do for an idle environment
                for _, own in parts:
                    rows[own], start = np.arange(start, start + len(own)), start + len(own)
                chosen = self._act(map_rows(observations, partial(_gathered, rows), *[batch for batch, _ in parts]))
            if len(ids) == size:
                result = envs.step(chosen)
            else:
                try:
                    chosen = map_rows(actions, partial(pick_rows, rows=ids, count=size), chosen)
                except EncodeError as error:
                    raise with_advice(error, "The policy must return an action for each row that it gets") from None
                envs.send(chosen, ids)
                result = envs.recv(env_ids=ids)
            parts, ended = [(result[0], ids)], self._note(result, ids)
            if ended is not None:
                self._reset(ids[ended].tolist())
                ids = ids[~ended]

    def _reset(self, env_ids: Iterable[int]) -> None:
        seeds = {env_id: self._queue.popleft() for env_id in islice(env_ids, len(self._queue))}
        self._envs.send_reset(list(seeds), seed=list(seeds.values()))
        self._seed_of |= seeds

    def _receive_resets(self, stepping: NDArray[np.int64]) -> Any:
        if not self._has_slow_resets:
            with suppress(TimeoutError):
                return self._envs.recv(timeout=SLOW_RESET if len(stepping) else None)
        self._has_slow_resets, ready = True, self._envs.ready_ids
        return self._envs.recv(env_ids=ready) if len(ready) else None if len(stepping) else self._envs.recv(1)

    def play_in_rounds(self) -> None:
        """Where no environment can be reset alone, all start together, and what follows an episode does not count."""
        envs, everyone = self._envs, np.arange(self._tally.num_envs)
        while left := [seed for seed in self._seeds if seed not in self.played]:
            self._seed_of = {seed - left[0]: seed for seed in left if seed - left[0] < len(everyone)}
            batch, self._lengths[:], self._tally.sums = envs.reset(seed=left[0])[0], 0, {}
            while self._seed_of:
                result = envs.step(self._act(batch))
                batch, ended = result[0], self._note(result, everyone)
                if ended is not None and self._seed_of and self._tally.autoreset_mode is AutoresetMode.DISABLED:
                    batch = envs.reset(options={"reset_mask": ended.repeat(self._size)})[0]

    def _act(self, batch: Any) -> Any:
        if now() > self._next_report:
            self.show_progress()
        if self._wants_is_first:
            return self._policy(batch, is_first=(self._lengths == 0).repeat(self._size))
        return self._policy(batch)

    def _note(self, result: Any, ids: NDArray[np.int64]) -> Any:
        """Count a step of `ids`. Returns the mask of those whose episodes have ended, or None."""
        self._lengths[ids] += 1
        has_agents = isinstance(result[2], dict) or self._size > 1
        ended = self._tally.latest["done"] if has_agents else to_numpy(result[2] | result[3]) != 0
        if not len(rows := ended.nonzero()[0]):
            return None
        infos = pick_rows(self._tally.latest if self._size > 1 else result[4], rows, len(ids))
        for env_id, info in zip(ids[rows].tolist(), unbatched(infos, len(rows), True), strict=True):
            if "final_info" in info:  # the others are the next episode's, but for those of the wrappers
                info = info["final_info"] | {key: info[key] for key in info if key not in self._tally.latest}
            episode, self._lengths[env_id] = (self._tally.take(env_id), int(self._lengths[env_id]), info), 0
            if (seed := self._seed_of.pop(env_id, None)) is not None:
                if self._tally._row_kinds[env_id] & RowKind.RESTARTED:
                    self._queue.appendleft(seed)
                else:
                    self.played[seed] = episode
        return ended

    def show_progress(self, is_last: bool = False) -> None:
        self._next_report = now() + 0.5
        if (self._has_reported or not is_last) and sys.stderr and sys.stderr.isatty():
            self._has_reported, text = True, f"\r{len(self.played)} of {len(self._seeds)} episodes played"
            print(text, end="\n" * is_last, file=sys.stderr, flush=True)


def _gathered(rows: NDArray[np.intp], *batches: Any) -> Any:
    if isinstance(batches[0], list):
        return pick_rows(joined := list(chain(*batches)), rows, len(joined))
    return (sys.modules["torch"].cat if is_torch(batches[0]) else np.concatenate)(batches)[rows]
