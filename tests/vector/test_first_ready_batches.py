"""Large batches from `recv`, which are lent from a ring or copied into memory that was let go of."""

import os
import random
import tracemalloc
from contextlib import suppress
from multiprocessing import TimeoutError

import numpy as np
import pytest

from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, Counter, Gate, counters, fail
from tests.helpers import is_lent, times
from tests.systems import QUICK, kill_self

N = 6


def started(**options):
    envs = AsyncVectorEnv(counters(N, width=WIDE), context=QUICK, **options)
    envs.reset()
    envs.send([0] * N)
    return envs


def turn(envs, count=N // 2):
    steps = envs.recv(count)
    envs.send([0] * count, steps.env_ids)
    return steps.observations


@pytest.mark.needs("page tables")
def test_they_are_lent_except_while_an_old_one_is_kept():
    with started(num_workers=1) as envs:
        assert [is_lent(turn(envs)) for _ in range(40)][4:] == [True] * 36
        kept = turn(envs)
        truth = kept.copy()
        assert not [is_lent(turn(envs)) for _ in range(40)][-1]
        assert (kept == truth).all()
        del kept
        assert [is_lent(turn(envs)) for _ in range(40)][-1]
        envs.recv()


def test_copies_reuse_memory_only_once_its_last_view_has_gone():
    with started(shared_memory=False) as envs:
        view = turn(envs)[0, 4:]
        address, truth = view.ctypes.data, view.copy()
        assert address not in [turn(envs)[0, 4:].ctypes.data for _ in range(5)]
        assert (view == truth).all()
        del view
        _decoys = [np.empty((N // 2, WIDE), np.int64) for _ in range(4)]  # which would take memory that was freed
        assert turn(envs)[0, 4:].ctypes.data == address
        envs.recv()


def test_a_copy_that_outlives_its_vector_environment_keeps_only_its_own_memory():
    with AsyncVectorEnv(counters(N, width=WIDE), num_workers=0) as envs:
        tracemalloc.start()
        last = [envs.reset()[0] for _ in range(20)][-1]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert last.nbytes <= held < 2 * last.nbytes
    last.flags.writeable = False
    last.flags.writeable = True


@pytest.mark.needs("page tables")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_keeps_the_batch_that_it_was_born_with():
    with started(num_workers=1) as envs:
        for _ in range(9):
            batch = turn(envs)
        assert is_lent(batch)
        truth, (theirs, ours) = batch.copy(), os.pipe()
        if not (child := os.fork()):
            os.read(theirs, 1)
            os._exit(int((batch != truth).any()))
        del batch
        for _ in range(40):
            turn(envs)
        os.write(ours, b".")
        assert os.waitpid(child, 0)[1] == 0
        os.close(theirs), os.close(ours), envs.recv()


def test_a_step_that_was_given_up_overwrites_nothing(tmp_path):
    gate = Gate(tmp_path)
    with started() as envs:
        for _ in range(9):
            turn(envs)
        envs.recv()
        envs.apply(Counter.arm, "step", gate, env_ids=[0])
        envs.send([0] * N)
        with pytest.raises(TimeoutError):
            envs.recv(timeout=0.01)
        envs.reset_async()
        gate.open()
        first = envs.reset_wait()[0]
        envs.send([0] * N)
        batches = [(batch := turn(envs), batch.copy()) for _ in range(20)]
        assert (first[:, 4:] == 0).all()
        assert all((batch == truth).all() for batch, truth in batches)
        envs.recv()


@pytest.mark.filterwarnings("ignore:The worker of", "ignore:Calling `close` while")
@pytest.mark.parametrize("seed", range(times(8)))
def test_every_row_is_right_and_stays_so_whatever_is_kept(seed):
    """Some environments fall behind, fail or die, and some batches are held for laps of the ring."""
    dice, kept, last = random.Random(seed), [], np.zeros((N, 3), np.int64)
    with started(num_workers=dice.choice([2, N]), max_restarts=99) as envs:
        for _ in range(400):
            with suppress(KeyError):
                steps = envs.recv(min(dice.choice([2, 3, 3, 3]), len(envs.pending_ids)))
                batch, ids, is_lost = steps.observations, steps.env_ids, steps.truncations
                assert (batch[:, 0] == ids).all()
                assert (batch[:, 4:] == batch[:, 2:3]).all()
                assert (batch[:, 2] == np.where(steps.is_first, 0, last[ids, 2] + ~is_lost)).all()
                last[ids] = batch[:, :3]
                kept.append((batch, batch.copy(), dice.choice([0.01] + [0.9] * 30)))
            assert all((batch == truth).all() for batch, truth, _ in kept)
            kept = [each for each in kept if dice.random() > each[2]]
            if dice.random() < 0.02:
                ids = envs.pending_ids
                with suppress(KeyError):
                    steps = envs.recv(env_ids=ids)
                    last[ids] = steps.observations[:, :3]
                    assert (envs.reset(options={"reset_mask": np.arange(N) == 0})[0][1:, 2] == last[1:, 2]).all()
                    last[0] = 0
                    envs.apply(Counter.arm, "step", dice.choice([fail, kill_self]), env_ids=[dice.randrange(N)])
            idle = [each for each in range(N) if each not in envs.pending_ids and dice.random() < 0.9]
            envs.send([0] * len(idle), idle)
        envs.close(terminate=True)
