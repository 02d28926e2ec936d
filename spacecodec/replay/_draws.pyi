from typing import Any

from spacecodec.replay._ring import Ring

def draw(ring: Ring, n: int, length: int, n_step: int, gamma: float, stack: int, beta: float | None) -> Any: ...
