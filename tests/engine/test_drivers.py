"""An environment of another kind needs a driver and a collector, and nothing of the engine."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from spacecodec._codec.compile import compile_space
from spacecodec._engine import Driver, Options, RowKind, Setup, check_ids, open_engine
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
    def describe(self, is_env_zero):
        return self.env.start

    def reset(self, keywords):
        self.env.deal()
        return self.observe(), {}

    def step(self, action):
        self.env.take(action)
        stake, is_over = self.setup.driver_options, self.env.heap == 0
        payoffs = np.roll([-stake, stake], self.env.player) * is_over
        self.write_step(self.observe(), {"payoffs": payoffs}, {"taken": action}, is_over)

    def write_restart(self, observation):
        self.write_step(observation, self.blank_outcome(), {"adjourned": True}, True)

    def blank_outcome(self):
        return {"payoffs": [0, 0]}

    def observe(self):
        return {"heap": self.env.heap, "to_move": str(self.env.player)}

    def close(self):
        pass


class NimCollector:
    def steps(self, rows):
        return {**rows.observations(), **rows.outcomes(), "notes": [info for info, _ in rows.info_list()]}

    def resets(self, rows):
        return rows.observations()["heap"]


def plan(heaps):
    board = spaces.Dict(heap=spaces.Discrete(max(heaps) + 1), to_move=spaces.Text(1))
    trees = map(compile_space, [board, spaces.Dict(payoffs=spaces.Box(-9, 9, (2,), int)), spaces.Discrete(4)])
    return Setup(*trees, AutoresetMode.NEXT_STEP, driver_options=3), NimCollector()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_board_game_runs_through_the_engine_and_gets_autoreset_and_restarts_from_it(shared_memory):
    env_fns = [partial(Nim, heap) for heap in (2, 5, 7)]
    options = Options(env_fns=env_fns, num_workers=2, context=QUICK, shared_memory=shared_memory, max_restarts=1)
    engine = open_engine(options, NimDriver, plan)
    try:
        engine.start_resets({0: {}, 1: {}, 2: {}}, "deal")
        assert engine.finish_resets(None, "deal").tolist() == [2, 5, 7]
        engine.start_steps([3, 2], check_ids([2, 0], 3), "move")
        moved, env_ids = engine.finish_steps(None, None, None, "move")
        expected = {"heap": np.array([0, 4]), "to_move": ("1", "1"), "payoffs": np.array([[3, -3], [0, 0]])}
        assert_same((moved, env_ids), ({**expected, "notes": [{"taken": 2}, {"taken": 3}]}, np.array([0, 2])))
        engine.call(lambda game: setattr(game, "take", lambda _: kill_self()), [()], check_ids([2], 3), "sabotage")
        engine.start_steps(np.array([0, 1, 1]), None, "move")
        with pytest.warns(RuntimeWarning, match="replaced"):
            moved = engine.finish_lock_step(None, "move")
        assert (moved["heap"].tolist(), moved["notes"]) == ([2, 4, 4], [{}, {"taken": 1}, {"adjourned": True}])
        shown = RowKind.IS_FIRST | RowKind.IS_TRANSITION | RowKind.RESTARTED
        kinds = [kind & shown for kind in engine.row_kinds]
        assert kinds == [RowKind.IS_FIRST, RowKind.IS_TRANSITION, RowKind.RESTARTED]
    finally:
        engine.close()
