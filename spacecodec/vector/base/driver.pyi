from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from spacecodec._engine import Driver, Rows

OUTCOME_SPACE: Space[Any]

class GymnasiumDriver(Driver):
    def __init__(self, env: Any) -> None: ...

@disjoint_base
class GymnasiumCollector:
    lists_infos: bool
    def steps(self, rows: Rows) -> tuple[Any, Any, Any, Any, Any]: ...
    def resets(self, rows: Rows) -> tuple[Any, Any]: ...
    def rewards(self, rows: Rows, numbers: NDArray[np.float64]) -> NDArray[np.float64]: ...

def as_dict(info: Any) -> dict[Any, Any]: ...
def as_reward(reward: Any) -> float | NDArray[np.float64]: ...
def as_flag(flag: Any, name: str, env_id: int) -> bool: ...
