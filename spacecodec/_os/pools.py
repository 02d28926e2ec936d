"""The thread pools of BLAS, OpenMP and torch, each of which would start a thread for every core in every worker."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from spacecodec._os.cores import usable_cores
from spacecodec._os.system import at_fork

_OPENMP, _MKL = "OMP_NUM_THREADS", "MKL_NUM_THREADS"
_VARIABLES = (_OPENMP, _MKL, "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_lock = threading.RLock()
"""While one thread starts workers, another would take their limits for the user's."""


class ThreadLimits(NamedTuple):
    """A library that is loaded later reads `variables`. One that is loaded already has to be told."""

    start_method: str
    share: int
    variables: dict[str, str]
    users: frozenset[str]
    """The variables that are the user's choice, and that we leave as they are."""

    def impose(self) -> None:
        """In a worker, before it makes its environments."""
        limits = self._limit_loaded(contextlib.ExitStack()) if self.start_method == "forkserver" else self
        os.environ.update(limits.variables)
        if torch := sys.modules.get("torch"):  # it keeps a count of its own, which it puts in place of OpenMP's
            if limits.variables[_OPENMP] == limits.variables[_MKL] == "1":
                torch.set_num_threads(1)
            elif _MKL not in limits.users and torch.get_num_threads() > self.share:
                torch.set_num_threads(self.share)

    def _limit_loaded(self, undo: contextlib.ExitStack) -> ThreadLimits:
        """GNU's OpenMP does not notice a fork, and waits for ever for the threads that it had before."""
        from threadpoolctl import ThreadpoolController

        libraries: list[Any] = ThreadpoolController().lib_controllers
        has_gnu = any(library.prefix == "libgomp" for library in libraries)
        may_hang = has_gnu and (self.start_method == "fork" or _fork_server_has_threads())
        for library in libraries:
            name, layer = library.internal_api.upper(), getattr(library, "threading_layer", None)
            if may_hang and (library.prefix == "libgomp" or layer in ("gnu", "openmp")):
                most = 1
            elif self.users & {_OPENMP, f"{name}_NUM_THREADS"}:
                continue
            else:
                most = self.share
            if (library.num_threads or 0) > most:
                undo.callback(_resize, library, library.num_threads)
                _resize(library, most)
        return self._replace(variables=self.variables | {_OPENMP: "1", _MKL: "1"}) if may_hang else self


@contextlib.contextmanager
def limiting_threads(workers: int, start_method: str) -> Iterator[ThreadLimits]:
    """For the start of some of `workers`. They inherit what they can, since it costs threads to tell a library late."""
    with _lock, contextlib.ExitStack() as undo:
        share, given = max(usable_cores() // workers, 1), {name: os.environ.get(name) for name in _VARIABLES}
        users = frozenset(name for name in _VARIABLES if given[name] or given[_OPENMP])
        variables = {name: given[name] or given[_OPENMP] or str(share) for name in _VARIABLES}
        limits = ThreadLimits(start_method, share, variables, users)
        if start_method == "fork":
            limits = limits._limit_loaded(undo)
        elif start_method == "spawn":
            for name in variables.keys() - os.environ.keys() - users:
                undo.callback(os.environ.pop, name, None)
                os.environ[name] = variables[name]
        yield limits


def _resize(library: Any, threads: int) -> None:
    """OpenBLAS starts all its threads at this, and they spin for a while on cores that starting workers need.

    So they are stopped again, as it does itself at a fork, unless another thread may be using them.
    """
    library.set_num_threads(threads)
    if threading.active_count() == 1 and hasattr(library.dynlib, "blas_thread_shutdown_"):
        library.dynlib.blas_thread_shutdown_()


def _fork_server_has_threads() -> bool:
    import psutil

    return psutil.Process(os.getppid()).num_threads() > 1


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


at_fork(after_in_child=_unlock)
