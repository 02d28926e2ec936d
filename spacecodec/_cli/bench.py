"""Times one environment under each way of vectorising it."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from spacecodec._cli.subject import Subject
from spacecodec._os.cores import usable_cores
from spacecodec.vector import AsyncVectorEnv
from spacecodec.vector.base.arguments import EnvFn
from spacecodec.vector.base.spaces import defines_equality

TURNS = 3
CHECK_STEPS = 200
CHECK_SECONDS = 2
"""The check goes on for so many steps, unless they take longer than this..."""
EPISODE_SECONDS = 10
"""...and in any case past the end of an episode in every environment, unless that takes longer than this."""
STEPS_PAST_END = 5
THREADS: dict[str, Any] = {"threads": True}


class Row(TypedDict):
    name: str
    steps_per_second: float
    speedup: float
    """Over Gymnasium's AsyncVectorEnv or, if that failed, over the slowest."""


class Report(TypedDict):
    env_id: str | None
    factory: str | None
    num_envs: int
    results: list[Row]
    packing_matches: bool | None
    """None if that cannot be told."""
    packing: str
    num_workers: int | str | None
    threads: bool
    code: str


def benchmark(subject: Subject, num_envs: int, progress: Callable[[str], None]) -> Report:
    env_fns = [subject.env_fn()] * num_envs
    ours = {f"spacecodec, num_workers={choice!r}": {"num_workers": choice} for choice in _worker_choices(num_envs)}
    builders: dict[str, Callable[[], VectorEnv[Any, Any, Any]]] = {
        name: partial(AsyncVectorEnv, env_fns, **options) for name, options in ours.items()
    }
    # The rest come last, since they build environments in this process, which may make it unsafe to fork.
    builders["gymnasium AsyncVectorEnv"] = partial(_gymnasium_async, env_fns)
    for name, options in {"spacecodec, num_workers=0": {"num_workers": 0}, "spacecodec, threads=True": THREADS}.items():
        builders[name], ours[name] = partial(AsyncVectorEnv, env_fns, **options), options
    builders["gymnasium SyncVectorEnv"] = partial(gymnasium.vector.SyncVectorEnv, env_fns)

    matches, verdict = _check_packing(env_fns, progress)
    rates = {}
    for number, (name, build) in enumerate(builders.items(), 1):
        progress(f"[{number}/{len(builders)}] timing {name}")
        try:
            rates[name] = _time(build)
        except Exception as error:
            if number == 1:  # the default, which whatever runs at all can use
                raise
            progress(f"{name} cannot run this environment: {error!r}")
    best, second, *_ = (
        [ours[name] for name in sorted(ours, key=lambda name: -rates.get(name, 0))] if matches else [{}] * 2
    )
    if best is THREADS:
        best = second
        with contextlib.suppress(Exception):  # they may race
            best = THREADS if _run_alike(env_fns, THREADS, progress) else second
    baseline = rates.get("gymnasium AsyncVectorEnv") or min(rates.values())
    return Report(
        env_id=subject.env_id,
        factory=subject.factory,
        num_envs=num_envs,
        results=[
            Row(name=name, steps_per_second=rate, speedup=rate / baseline)
            for name, rate in sorted(rates.items(), key=lambda item: item[0] in ours)
        ],
        packing_matches=matches,
        packing=verdict,
        num_workers=best.get("num_workers"),
        threads=best is THREADS,
        code=subject.code(num_envs, best),
    )


def _worker_choices(num_envs: int) -> list[Any]:
    cores = usable_cores()
    counts = [count for count in (cores // 2, cores, 2 * cores) if 0 < count < num_envs]
    return [None, *("auto" if count == cores else count for count in counts)]


def _gymnasium_async(env_fns: list[EnvFn]) -> VectorEnv[Any, Any, Any]:
    try:
        return gymnasium.vector.AsyncVectorEnv(env_fns)
    except (ValueError, TypeError):  # its shared memory refuses some spaces
        return gymnasium.vector.AsyncVectorEnv(env_fns, shared_memory=False)


def _time(build: Callable[[], VectorEnv[Any, Any, Any]]) -> float:
    envs = build()
    try:
        rate = _rate(envs)
    except BaseException:
        if isinstance(envs, gymnasium.vector.AsyncVectorEnv):
            for process in envs.processes:  # after an error in a step, Gymnasium's `close` can wait for ever
                process.kill()
            envs.closed = True
        raise
    envs.close()
    return rate


def _rate(envs: VectorEnv[Any, Any, Any]) -> float:
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(64)])
    timer = timeit.Timer(lambda: envs.step(next(actions)), "gc.enable()")
    turns = [timer.autorange() for _ in range(TURNS)]
    return statistics.median(envs.num_envs * steps / seconds for steps, seconds in turns)


def _check_packing(env_fns: list[EnvFn], progress: Callable[[str], None]) -> tuple[bool | None, str]:
    try:
        matches = _run_alike(env_fns, {"num_workers": 1}, progress)
    except Exception as error:
        _run_alike(env_fns, {}, progress)  # it raises too, unless packing was the cause
        return False, f"Packing FAILS with {error!r}. Leave num_workers unset."
    if matches:
        return True, "Packing gives the same trajectory as one process for each environment, across an episode's end."
    if matches is None:
        return None, (
            f"Packing could not be checked across an episode's end, as none came within {EPISODE_SECONDS} seconds. "
            "Until then it gave the same trajectory."
        )
    if _run_alike(env_fns, {}, progress) is not False:
        return False, "Packing gives a DIFFERENT trajectory: these environments share state. Leave num_workers unset."
    return None, "Packing cannot be checked: the same seed gives a different trajectory even without it."


def _run_alike(env_fns: list[EnvFn], options: dict[str, Any], progress: Callable[[str], None]) -> bool | None:
    """None if they do, but no episode has ended. Shared state often shows only in an autoreset."""
    with AsyncVectorEnv(env_fns) as apart, AsyncVectorEnv(env_fns, **options) as other:
        progress(f"comparing trajectories with {options or 'the defaults'}")
        if not _are_equal(apart.reset(seed=0)[0], other.reset(seed=0)[0]):
            return False
        apart.action_space.seed(0)
        started, first_ends = time.perf_counter(), np.full(len(env_fns), np.inf)
        for step in itertools.count(1):
            actions = apart.action_space.sample()
            expected = apart.step(actions)[:4]  # infos can hold timings
            if not _are_equal(expected, other.step(actions)[:4]):
                return False
            first_ends[(expected[2] | expected[3]) & (first_ends > step)] = step
            are_past, seconds = first_ends + STEPS_PAST_END <= step, time.perf_counter() - started
            if seconds > EPISODE_SECONDS or (are_past.all() and (step >= CHECK_STEPS or seconds > CHECK_SECONDS)):
                break
    return True if are_past.any() else None


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_equal(one[key], other[key]) for key in one)
    if isinstance(one, (tuple, list)):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    if not defines_equality(one) and hasattr(one, "__dict__"):
        return _are_equal(vars(one), vars(other))
    return bool(one == other)
