from collections.abc import Collection
from typing import Any, final

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from spacecodec.vector.base.stepping import Relay

@final
class Results:
    observations: Any
    rewards: Any
    infos: Any

def with_rows(rows: NDArray[np.intp], batch: Any, others: Any) -> NDArray[Any]: ...

@final
class WrapperRelay(Relay):
    given_space: Space[Any]
    listener: Any
    def __init__(self, wrapper: VectorEnv[Any, Any, Any], overridden: Collection[str]) -> None: ...
    @property
    def env_ids(self) -> NDArray[np.int64]: ...
    @property
    def old_rows(self) -> Any: ...
    @property
    def follows_episodes(self) -> bool: ...
