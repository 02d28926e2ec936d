from enum import IntFlag
from typing import final

from spacecodec._engine.parent.results import LastResults
from spacecodec._engine.parent.supervisor import Supervisor
from spacecodec._engine.protocol.batches import EnvIds
from spacecodec._engine.transport.interface import Transport

class State(IntFlag):
    IDLE = 0
    HELD = 1
    RUNNING = 2
    ANSWERED = 3
    ABANDONED = 4
    BLOCKED = 5
    WITHDRAWN = 6

class Mark(IntFlag):
    OUTLASTED = 8
    GIVEN_UP = 16
    KEPT = 32
    RAISED = 64

class Event(IntFlag):
    ASK = 0
    POST = 1
    ANSWER = 2
    SETTLE = 3
    WITHDRAW = 4
    LOSE = 5
    POLL = 6
    GIVE_UP = 7
    RESUME = 8
    KEEP = 9
    DROP = 10
    FAIL = 11
    FORGET_FAILURE = 12

TRANSITIONS: dict[State, dict[Event, State]]
MARKINGS: dict[Event, tuple[int, int]]
UNMARKED: dict[State, int]

@final
class RequestTable:
    def __init__(self, size: int) -> None: ...
    def __getitem__(self, env_id: int, /) -> State: ...
    def fire(self, ids: EnvIds, event: Event, op: int = ...) -> int: ...
    def with_marks(self, marks: int, op: int = ...) -> EnvIds: ...
    def awaited(self, op: int) -> int: ...
    def unanswered(self, op: int) -> int: ...
    def running(self) -> int: ...

@final
class Dispatcher:
    def __init__(
        self, transport: Transport, results: LastResults, supervisor: Supervisor, max_concurrency: int | None
    ) -> None: ...
    def busy_workers(self) -> set[int]: ...
    def steps_under_way(self) -> dict[int, tuple[float, bool]]: ...
    def withdraw(self, worker: int) -> None: ...
    def repeat(self, worker: int) -> None: ...
