from typing import Any, final

from gymnasium import Space
from typing_extensions import disjoint_base

from spacecodec._engine.parent.rows import Rows
from spacecodec._engine.worker.server import Driver, ResultWriter
from spacecodec.vector._rewards import RewardShape

OUTCOME_SPACE: Space[Any]

@disjoint_base
class GymnasiumDriver(Driver):
    def __init__(self, env: Any) -> None: ...
    def start_episode(self, keywords: dict[str, Any]) -> tuple[Any, Any]: ...
    def conclude(
        self,
        observation: Any,
        reward: Any,
        terminated: bool,
        truncated: bool,
        info: dict[str, Any],
        result: ResultWriter,
    ) -> None: ...

@final
class GymnasiumCollector:
    def __init__(self) -> None: ...
    @property
    def rewards(self) -> RewardShape: ...
    def steps(self, rows: Rows) -> tuple[Any, Any, Any, Any, dict[str, Any]]: ...
    def resets(self, rows: Rows) -> tuple[Any, dict[str, Any]]: ...

@final
class ListingCollector:
    def __init__(self, rewards: RewardShape) -> None: ...
    @property
    def rewards(self) -> RewardShape: ...
    def steps(self, rows: Rows) -> tuple[Any, Any, Any, Any, list[dict[str, Any]]]: ...
    def resets(self, rows: Rows) -> tuple[Any, list[dict[str, Any]]]: ...
