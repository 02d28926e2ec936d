from typing import Any, final

from gymnasium import Space
from typing_extensions import disjoint_base

from spacecodec._codec.node import LeafNode
from spacecodec.wrappers._relay import Results

def as_stored(space: Space[Any], value: Any) -> Any: ...

@final
class FrameStacks:
    def __init__(
        self, space: Any, stacked_space: Any, num_envs: int, size: int, padding: Any, has_finals: bool, axes: Any
    ) -> None: ...
    def update(self, results: Results) -> None: ...

@disjoint_base
class Frames: ...

@final
class ArrayFrames(Frames):
    def __init__(self, leaf: LeafNode, num_envs: int, size: int, padding: Any, axis: int | None) -> None: ...

@final
class ValueFrames(Frames):
    def __init__(self, space: Space[Any], num_envs: int, size: int, padding: Any) -> None: ...
