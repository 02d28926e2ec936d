"""From a front end's options to an engine that will not outlive its owner."""

from __future__ import annotations

import atexit
import multiprocessing
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from multiprocessing.util import Finalize
from numbers import Integral, Real
from typing import Any, Literal

from gymnasium.vector import VectorEnv

from spacecodec._codec.messages import show
from spacecodec._engine.backends.in_process import InProcessBackend
from spacecodec._engine.backends.processes import ProcessBackend
from spacecodec._engine.backends.threads import ThreadBackend
from spacecodec._engine.parent.backend import Backend
from spacecodec._engine.parent.closing import Closing
from spacecodec._engine.parent.engine import Engine
from spacecodec._engine.protocol.handshake import EnvFn, Setup
from spacecodec._engine.worker.server import Driver
from spacecodec._os.cores import usable_cores
from spacecodec._os.processes import start_method

NumWorkers = int | Literal["auto"] | None

THREADS_DEFAULTS = {"max_restarts": 0, "step_timeout": None, "context": None, "shared_memory": True}
FACTORY_ADVICE = "Pass a list of functions that each make one environment, such as [lambda: gymnasium.make(id)] * n"
VECTOR_ADVICE = (
    "In place of `gymnasium.make_vec`, call `spacecodec.vector.make_vec`. "
    "For whole vector environments in workers, pass `ConcatVectorEnv` functions that make them"
)


@dataclass(frozen=True)
class Options:
    """The arguments that every front end passes on, as `AsyncVectorEnv` describes them. Wrong ones are refused here.

    With `actor_options` the workers are Ray actors. Without workers, the options of processes have nothing to apply
    to. They are accepted, so that one number is the switch.
    """

    env_fns: Sequence[EnvFn]
    num_workers: NumWorkers = None
    context: str | None = None
    daemon: bool = True
    shared_memory: bool = True
    threads: bool = False
    actor_options: Mapping[str, Any] | None = None
    placement_timeout: float | None = None
    copy: bool = True
    max_concurrency: int | None = None
    max_restarts: int = 0
    step_timeout: float | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **others: Any) -> Options:
        """Those of a constructor's `locals()` that are options, and any that it has under other names."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments} | others)

    def __post_init__(self) -> None:
        _check_env_fns(self.env_fns)
        if self.max_concurrency is not None:
            count("max_concurrency", self.max_concurrency, 1)
        if (seconds := self.step_timeout) is not None and not (isinstance(seconds, Real) and seconds > 0):
            raise ValueError(f"`step_timeout` must be a positive number of seconds or None, got {show(seconds)}")
        if (count("max_restarts", self.max_restarts, 0) or seconds is not None) and not self.worker_count():
            name = "max_restarts" if self.max_restarts else "step_timeout"
            raise ValueError(f"`{name}` cannot be used with num_workers=0, where there is no worker to stop or replace")
        for name, default in THREADS_DEFAULTS.items() if self.threads else ():
            if (value := getattr(self, name)) != default:
                reason = "they share this process, and cannot be stopped or replaced"
                raise ValueError(f"`{name}={value!r}` cannot be used with threads=True: {reason}")

    def worker_count(self) -> int:
        return len(self.env_fns) if self.num_workers is None else count_workers(self.num_workers)


def count_workers(given: object) -> int:
    if isinstance(given, str) and given != "auto":
        raise ValueError(f'`num_workers` must be a number, "auto" or None, got {given!r}')
    return usable_cores() if isinstance(given, str) else count("num_workers", given, 0)


def open_engine(
    options: Options,
    driver_class: type[Driver],
    plan: Callable[[list[Any]], tuple[Setup, Any]],
    own_close: Callable[[], None] | None = None,
) -> Engine:
    """Start the workers, and give `plan` each environment's description, for which it returns a Setup and a collector.

    If anything fails, no worker is left. The engine closes when it is collected, or at exit, and there it first calls
    `own_close`, a method of the front end.
    """
    backend = _backend(options, driver_class)
    closing = Closing(backend)
    try:
        engine = Engine(backend, closing, *plan(backend.start()), options)
    except BaseException:
        try:
            closing.limit()
            closing.run(backend.starting, advice="")
        finally:
            closing.release()
        raise
    # Strong references would keep `env_fns` alive, and with them any object that both owns the vector environment and
    # made those functions. This hook runs before multiprocessing ends its children, which is too late only for Ray.
    references = weakref.ref(engine), own_close and weakref.WeakMethod(own_close)
    closing.exit_hook = Finalize(None, _close_at_exit, references, exitpriority=10)
    if options.actor_options is not None:
        atexit.register(closing.exit_hook)
    return engine


def _close_at_exit(reference: weakref.ref[Engine], own_close: weakref.WeakMethod[Any] | None) -> None:
    if (engine := reference()) is not None:
        engine.close_unattended(own_close and own_close())


def _backend(options: Options, driver_class: type[Driver]) -> Backend:
    env_fns, workers = options.env_fns, options.worker_count()
    if options.actor_options is not None:
        from spacecodec._engine.backends.actors import ActorBackend

        return ActorBackend(driver_class, env_fns, workers, dict(options.actor_options), options.placement_timeout)
    if workers and options.threads:
        return ThreadBackend(driver_class, env_fns, workers)
    if workers:
        return ProcessBackend(driver_class, env_fns, workers, options.context, options.daemon, options.shared_memory)
    multiprocessing.get_context(start_method(options.context))  # a wrong name is an error all the same
    return InProcessBackend(driver_class, env_fns, 1)


def count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, got {show(value)}")
    return int(value)


def factory_advice(given: object) -> str:
    return f"{FACTORY_ADVICE}. {VECTOR_ADVICE}." if isinstance(given, VectorEnv) else f"{FACTORY_ADVICE}."


def _check_env_fns(env_fns: Any) -> None:
    if isinstance(env_fns, (VectorEnv, str)) or not hasattr(env_fns, "__len__"):
        raise TypeError(f"env_fns is a {type(env_fns).__name__}. {factory_advice(env_fns)}")
    if len(env_fns) == 0:
        raise ValueError("env_fns is empty: a vector environment needs at least one environment")
    for env_id, env_fn in enumerate(env_fns):
        if not callable(env_fn):
            problem = f"env_fns[{env_id}] is a {type(env_fn).__name__}; it must be a function that makes one"
            raise TypeError(f"{problem}. {factory_advice(env_fn)}")
