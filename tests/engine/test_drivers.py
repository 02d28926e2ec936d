"""An environment of another kind needs a driver and a collector, and nothing of the engine."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from spacecodec._codec.compile import compile_space
from spacecodec._engine.backends.processes import ProcessBackend
from spacecodec._engine.parent.launch import launch, starting
from spacecodec._engine.protocol.batches import ids_of
from spacecodec._engine.protocol.handshake import Setup
from spacecodec._engine.worker.server import Driver
from tests.helpers import assert_same
from tests.systems import QUICK, kill_self


class Nim:
    """Two players take turns at a heap. It has no rewards, no flags and none of Gymnasium's methods."""

    def __init__(self, heap):
        self.start = heap

    def deal(self):
        self.heap, self.player = self.start, 0

    def take(self, count):
        self.heap, self.player = self.heap - count, 1 - self.player


class NimDriver(Driver):
    def describe(self, is_first):
        return self.env.start

    def configure(self, options):
        self.stake = options["stake"]

    def reset(self, keywords, result):
        self.env.deal()
        self.report(result, {})

    def step(self, action, result):
        self.env.take(action)
        self.report(result, {"taken": action})

    def revive(self, observation, result):
        self.env.heap, self.env.player = observation["heap"], int(observation["to_move"])
        self.report(result, {"resumed": True})

    def report(self, result, info):
        payoffs = np.roll([-self.stake, self.stake], self.env.player) * (self.env.heap == 0)
        result.write({"heap": self.env.heap, "to_move": str(self.env.player)}, {"payoffs": payoffs}, info)

    def close(self):
        pass


class NimCollector:
    def steps(self, rows):
        return {**rows.observations(), **rows.outcomes(), "notes": [info for info, _ in rows.info_list()]}

    def resets(self, rows):
        return rows.observations()["heap"]


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_board_game_runs_through_the_engine(shared_memory):
    backend = ProcessBackend(NimDriver, [partial(Nim, heap) for heap in (2, 5, 7)], 2, QUICK, True, shared_memory)
    with starting(backend) as heaps:
        board = spaces.Dict(heap=spaces.Discrete(max(heaps) + 1), to_move=spaces.Text(1))
        trees = map(compile_space, [board, spaces.Dict(payoffs=spaces.Box(-9, 9, (2,), int)), spaces.Discrete(4)])
        engine = launch(backend, Setup(*trees, {"stake": 3}, batch_infos=False), NimCollector(), max_restarts=1)
    try:
        engine.start_resets({0: {}, 1: {}, 2: {}}, "deal")
        assert engine.finish_resets(None, "deal").tolist() == [2, 5, 7]
        engine.start_steps([3, 2], ids_of([2, 0]), "move")
        moved, env_ids = engine.finish_steps(None, None, "move")
        expected = {"heap": np.array([0, 4]), "to_move": ("1", "1"), "payoffs": np.array([[3, -3], [0, 0]])}
        assert_same((moved, env_ids), ({**expected, "notes": [{"taken": 2}, {"taken": 3}]}, np.array([0, 2])))
        engine.call(lambda game: setattr(game, "take", lambda _: kill_self()), [()], ids_of([2]), "sabotage")
        engine.start_steps(np.array([0, 1, 1]), None, "move")
        with pytest.warns(RuntimeWarning, match="replaced"):
            moved = engine.finish_lock_step(None, "move")
        assert (moved["heap"].tolist(), moved["notes"][2]) == ([0, 4, 4], {"resumed": True})
    finally:
        engine.close()
