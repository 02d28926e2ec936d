from typing import Any, final

from gymnasium import Space

from spacecodec.wrappers._results import Results

def as_stored(space: Space[Any], value: Any) -> Any: ...

@final
class FrameStacks:
    def __init__(
        self, space: Space[Any], stacked_space: Space[Any], num_envs: int, size: int, padding: Any, has_finals: bool
    ) -> None: ...
    def update(self, results: Results) -> None: ...
