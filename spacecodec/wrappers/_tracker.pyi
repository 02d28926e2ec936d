from collections.abc import Callable
from typing import Any, final

from gymnasium.vector import AutoresetMode, VectorEnv

@final
class InferredKinds:
    def __init__(self, num_envs: int, mode: AutoresetMode, beneath: bytearray | None) -> None: ...

@final
class RowTracker:
    def __init__(self, wrapper: VectorEnv[Any, Any, Any]) -> None: ...
    def watch(self, method: Callable[[Any], Any], argument: Any) -> Any: ...
