from typing import Any

from gymnasium import Space
from typing_extensions import disjoint_base

from spacecodec._engine.worker.driver import Driver, ResultWriter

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
