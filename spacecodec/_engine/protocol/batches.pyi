from collections.abc import Iterable, Iterator
from enum import IntFlag
from typing import final

from spacecodec._engine.protocol.handshake import Geometry, Setup
from spacecodec._os.platform import Region

class RowKind(IntFlag):
    IS_FIRST = 1
    IS_TRANSITION = 2
    STEPPED = 4
    RESTARTED = 8
    ENDS_EPISODE = 16
    STARTS_EPISODE = 32
    AFTER_END = 64
    UNOBSERVED = 128

@final
class EnvIds:
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[int]: ...

def ids_of(items: Iterable[int]) -> EnvIds: ...
def check_ids(given: Iterable[int] | None, num_envs: int) -> EnvIds: ...

@final
class RowFormat: ...

@final
class RowFormats: ...

def plan(setup: Setup, env_ranges: list[range]) -> Geometry: ...

@final
class Batches:
    def __init__(self, geometry: Geometry, memory: Region) -> None: ...
    @property
    def geometry(self) -> Geometry: ...
