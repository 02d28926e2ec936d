from typing import final

from spacecodec._codec.node import Tree
from spacecodec.vector._board import Board
from spacecodec.vector._channel import Channel
from spacecodec.vector._stepper import Stepper
from spacecodec.vector._transport import Transport
from spacecodec.vector._workers import Workers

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
