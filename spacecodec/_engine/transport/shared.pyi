from typing import final

from spacecodec._codec.node import Tree
from spacecodec._engine.parent.workers import Workers
from spacecodec._engine.transport.board import Board
from spacecodec._engine.transport.channel import Channel
from spacecodec._engine.transport.transport import Transport
from spacecodec._engine.worker.stepper import Stepper

@final
class Queue:
    def __init__(self, board: Board, worker: int) -> None: ...

@final
class SharedTransport(Transport):
    def __init__(self, workers: Workers, observations: Tree, actions: Tree) -> None: ...
    @property
    def board(self) -> Board: ...
    @property
    def fd(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

def serve(stepper: Stepper, channel: Channel, board: Board, worker: int) -> None: ...
