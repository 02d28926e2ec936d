"""How long the workers get to close, and the warning if that was not enough."""

from __future__ import annotations

import math
import threading
import warnings
from multiprocessing.util import Finalize

from spacecodec._engine.parent.backend import Backend, uninterrupted
from spacecodec._os.clock import now, wait_until

EXIT_SECONDS = 10
"""Seconds that workers get where no caller is there to say how long: at exit, or on collection."""
FORCE_SECONDS = 2
"""More than a backend needs to force its workers."""
FORCED = "were stopped by force, so what they were saving may be lost."
LEFT = "were left running, as a thread cannot be stopped. Each is closed when its thread gets to it."
ADVICE = " To give them longer, call `close(timeout=seconds)`."


class Closing:
    """One closing of a backend's workers. Later calls, from a thread or a signal handler, can only hurry it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._deadline = math.inf
        self._was_asked_to_force = self._is_over = False
        self.thread: int | None = None
        """The one that runs it."""
        self.exit_hook: Finalize | None = None

    def limit(self, timeout: float | None = None) -> None:
        """Give the workers at most `timeout` seconds from now, or EXIT_SECONDS."""
        self._deadline = min(self._deadline, now() + (EXIT_SECONDS if timeout is None else timeout))
        self._was_asked_to_force |= timeout == 0 and self._backend.can_force

    def run(self, stuck: set[int], advice: str = ADVICE) -> None:
        harmed: set[int] = set()
        if self._backend.is_released:  # a constructor was interrupted just as it had made its engine, and both close
            return
        try:
            try:
                if not self._was_asked_to_force:
                    self._backend.ask_to_close()
                    harmed = self._backend.wait_for_close(stuck, self._is_overdue)
            except KeyboardInterrupt:
                raise
            except BaseException:  # from a signal handler, and the program is on its way out
                self.limit()
                harmed = self._backend.wait_for_close(stuck, self._is_overdue)
                raise
        finally:
            try:
                self._backend.force()
            finally:
                self._is_over = True
            if harmed and not self._was_asked_to_force:
                names = self._backend.names.some(sorted(harmed)).capitalize()
                warnings.warn(
                    f"{names} {FORCED if self._backend.can_force else LEFT}{advice}", RuntimeWarning, stacklevel=4
                )

    def join(self) -> None:
        """Wait for a `run` in another thread. One that a handler has interrupted cannot go on until we return."""
        try:
            if self.thread != threading.get_ident():
                wait_until(lambda: self._is_over or now() > self._deadline + FORCE_SECONDS)
        except KeyboardInterrupt:
            self.limit(0)
            raise

    def release(self) -> None:
        """A Ctrl-C would leave descriptors open, or be lost in one of the finalizers that this sets off."""
        with uninterrupted():
            if not self._backend.is_released:
                self._backend.is_released = True
                self._backend.release()
                if self.exit_hook is not None:
                    self.exit_hook.cancel()

    def _is_overdue(self) -> bool:
        return now() >= self._deadline
