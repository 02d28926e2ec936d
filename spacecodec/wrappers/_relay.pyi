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
    @property
    def env_ids(self) -> NDArray[np.int64]: ...
    @property
    def kinds(self) -> NDArray[np.uint8]: ...
    def of_agent(self, agent: Any) -> Results: ...

def with_rows(rows: NDArray[np.intp], batch: Any, others: Any) -> NDArray[Any]: ...

@final
class WrapperRelay(Relay):
    given_space: Space[Any]
    listener: Any
    has_infos: bool
    @property
    def agents(self) -> list[Any] | None: ...
    def __init__(self, wrapper: VectorEnv[Any, Any, Any], overridden: Collection[str]) -> None: ...
    @property
    def env_ids(self) -> NDArray[np.int64]: ...
    @property
    def old_rows(self) -> Any: ...
    @property
    def follows_episodes(self) -> bool: ...
