from enum import IntFlag
from typing import final

from spacecodec._engine.protocol.ids import EnvIds

class State(IntFlag):
    IDLE = 0
    HELD = 1
    RUNNING = 2
    ANSWERED = 3
    ABANDONED = 4
    BLOCKED = 5

class Event(IntFlag):
    ASK = 0
    POST = 1
    ANSWER = 2
    SETTLE = 3
    LOSE = 4

TRANSITIONS: dict[State, dict[Event, State]]

@final
class RequestTable:
    def __init__(self, size: int) -> None: ...
    def __getitem__(self, env_id: int, /) -> State: ...
    def fire(self, ids: EnvIds, event: Event, kind: int = ...) -> int: ...
    def awaited(self, kind: int) -> int: ...
    def unanswered(self, kind: int) -> int: ...
    def running(self) -> int: ...
