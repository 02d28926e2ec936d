"""The package's one clock. It is that of compiled code, which `time.monotonic` is not on every system."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from spacecodec._os.platform import seconds

now = seconds


def wait_until(condition: Callable[[], bool], deadline: float = math.inf) -> None:
    pause = 0.0005
    while not condition() and now() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
