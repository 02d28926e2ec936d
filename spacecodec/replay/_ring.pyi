from collections.abc import Callable
from typing import Any, TypeVar, final

import numpy as np
from numpy.typing import NDArray

from spacecodec._codec.table import Table

_Result = TypeVar("_Result")
LINK: np.dtype[np.void]
EDGES: tuple[int, int]
MAX_PRIORITY: float

@final
class Ring:
    observations: Table
    choices: Table
    rewards: Table
    capacity: int
    num_envs: int
    count: int
    added: int
    links: NDArray[np.void]
    sums: NDArray[np.float64] | None
    highest: float
    bits: np.random.PCG64
    def __init__(self, observations: Table, choices: Table, capacity: int, num_envs: int, bits: Any) -> None: ...
    def alone(self, function: Callable[..., _Result], *arguments: Any) -> _Result: ...
    def new_rewards(self, shape: tuple[int, ...]) -> Table: ...
    def new_sums(self) -> NDArray[np.float64]: ...
    def restore(self, count: int, added: int, slots: int, sums: NDArray[np.float64] | None, highest: float) -> None: ...
    def start(self, observations: Any, env_ids: Any, only_if_new: bool = False) -> None: ...
    def add(self, actions: Any, rewards: Any, led_to: Any, flags: Any, env_ids: Any, extras: Any) -> None: ...
    def set_priorities(self, ids: Any, priorities: Any) -> None: ...
