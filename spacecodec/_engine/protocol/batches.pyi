from typing import final

from spacecodec._engine.protocol.handshake import Geometry, Setup
from spacecodec._os.memory import Region

def plan(setup: Setup, env_ranges: list[range]) -> Geometry: ...

@final
class Batches:
    def __init__(self, geometry: Geometry, memory: Region) -> None: ...
    @property
    def geometry(self) -> Geometry: ...
