from typing import Any, final

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

@final
class Results:
    observations: Any
    rewards: Any
    infos: Any

@final
class Episodes:
    def __init__(self, num_envs: int, mode: AutoresetMode, may_restart: bool) -> None: ...
    @property
    def ended(self) -> NDArray[np.bool_]: ...
