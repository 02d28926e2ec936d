from typing import final

from spacecodec._codec.node import Tree
from spacecodec._engine.transport.frames import Frames

@final
class Observations:
    def __init__(self, tree: Tree, frames: Frames | None, num_envs: int, in_place: bool) -> None: ...
