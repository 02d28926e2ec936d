from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from spacecodec._os.cores import usable_cores
from spacecodec.vector import AsyncVectorEnv, ConcatVectorEnv, make_vec
from tests.envs import Counter, counters
from tests.helpers import assert_same, assert_same_rollout
from tests.shards.envs import SIZES, Clocks, cartpoles, clocks, synced

N = sum(SIZES)
ONES = np.ones(N, int)
in_process = partial(ConcatVectorEnv, num_workers=0)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (partial(Clocks, 2, None), ValueError, r'Shard 1 does not say .* Set its `metadata\["autoreset_mode"\]`'),
        (partial(Clocks, 2, AutoresetMode.DISABLED), ValueError, 'one `metadata."autoreset_mode".`.* shard 1 has'),
        (partial(Clocks, 2, width=3), ValueError, r"one `single_observation_space`.* shard 1 has Box\(.*\(3,\)"),
        (Counter, TypeError, "no vector environment. For single environments, use AsyncVectorEnv"),
        (Clocks(2), TypeError, "is a Clocks; it must be a function .* pass `ConcatVectorEnv` functions"),
    ],
)
def test_shards_that_do_not_go_together_are_refused(make_both, second, error, message):
    with pytest.raises(error, match=message):
        make_both([partial(Clocks, 2), second])


def test_the_mode_may_be_given_by_its_name():
    with in_process(clocks(mode="SameStep")) as envs:
        assert envs.autoreset_mode is envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP


@pytest.mark.parametrize(
    ("seed", "parts"),
    [
        (np.int64(10), (10, 12, 13)),
        ([5, 4, 3, 2, None, 0], ([5, 4], [3], [2, None, 0])),
        ((None, None, 1, None, None, None), (None, [1], None)),
        (np.arange(6), (np.arange(2), np.array([2]), np.arange(3, 6))),
    ],
)
def test_seeds_are_cut_into_the_shards_parts(seed, parts):
    with in_process(clocks()) as envs:
        envs.reset(seed=seed)
        assert_same(envs.apply(getattr, "last_seed"), parts)


def test_single_environments_get_plain_seeds_from_an_array():
    with in_process(synced(counters(N))) as envs:
        envs.send_reset([3, 4, 5, 2], seed=np.array([9, 8, 7, 6]))
        envs.recv()
        assert_same(envs.get_attr("last_seed"), (None, None, 6, 9, 8, 7))


def test_a_list_of_options_is_one_dict_for_each_shard():
    with in_process(clocks()) as envs:
        envs.reset(options=[{"task": task} for task in "aabccc"])
        assert envs.apply(getattr, "last_options") == ({"task": "a"}, {"task": "b"}, {"task": "c"})
        with pytest.raises(ValueError, match="one dict of `options` for all its environments"):
            envs.reset(options=[{"task": task} for task in "abbccc"])


def test_a_mask_is_cut_into_the_shards_parts(make_both):
    envs, mask = make_both(clocks()), np.array([0, 0, 1, 0, 1, 0], bool)
    envs.reset(options={"task": 0})
    envs.step(ONES)
    observations, _ = envs.reset(options={"reset_mask": mask, "task": 1})
    assert observations[:, 1].tolist() == (~mask).tolist()
    assert envs.is_first.tolist() == mask.tolist()
    expected = {"task": 0}, {"task": 1}, {"task": 1, "reset_mask": mask[3:]}
    assert_same(envs.apply(getattr, "last_options"), expected)


def test_a_shard_that_cannot_honour_a_mask_is_only_reset_whole(make_both):
    envs = make_both([partial(cartpoles, size) for size in SIZES])
    envs.reset()
    before = envs.step(ONES)[0]
    with pytest.raises(ValueError, match=r"splits shard 2, which has range\(3, 6\). CartPoleVectorEnv is not known"):
        envs.reset(options={"reset_mask": np.arange(N) < 4})
    after = envs.reset(options={"reset_mask": np.arange(N) < 2})[0]
    assert (before == after).all(1).tolist() == [False] * 2 + [True] * 4


class DropsTheMask(gymnasium.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options={"task": (options or {}).get("task")})


@pytest.mark.parametrize(
    "shard_fns", [clocks(honours_mask=False), [lambda fn=fn: DropsTheMask(fn()) for fn in synced(counters(N))]]
)
def test_a_shard_that_ignores_the_mask_unseen_is_found_out(make_both, shard_fns):
    envs, options = make_both(shard_fns), {"reset_mask": np.arange(N) == 4}
    envs.reset()
    envs.step(ONES)
    envs.apply(id)
    with pytest.raises(ValueError, match="Shard 2 changed observations outside its `reset_mask`"):
        envs.reset(options=options)
    with pytest.raises(gymnasium.error.ResetNeeded, match="reset all of its environments"):
        envs.reset(options=options)
    envs.step(ONES)
    assert envs.is_first.tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("ids", [[3], [4, 5], [0, 1, 3, 4], [3, 5, 4], [3, 2, 4, 5]])
def test_ids_that_split_a_shard_are_refused_with_its_range(ids):
    with in_process(synced(counters(N))) as envs:
        envs.reset()
        for attempt in (
            partial(envs.send, ONES[ids]),
            envs.send_reset,
            envs.recv,
            partial(envs.apply, id),
            partial(envs.set_attr, "note", 1),
        ):
            with pytest.raises(ValueError, match=r"split shard 2, .* range\(3, 6\)"):
                attempt(env_ids=ids)
        assert envs.pending_ids.size == 0


def test_calls_give_a_value_for_each_environment(make_both):
    envs = make_both([lambda fn=fn: gymnasium.vector.VectorWrapper(fn()) for fn in synced(counters(N))])
    envs.reset(seed=3)
    assert envs.call("echo", 1, b=2) == tuple((label, (1,), {"b": 2}) for label in range(N))
    envs.set_attr("note", "all")
    envs.set_attr("note", list("abcd"), env_ids=[3, 4, 5, 2])
    assert envs.get_attr("note") == ("all", "all", *"dabc")
    assert envs.get_attr("label", env_ids=[4, 0]) == (4, 0)
    assert envs.np_random_seed == tuple(range(3, 9))
    assert [frame[0, 0, 0] for frame in (*envs.render(), *envs.render(env_ids=[5]))] == [*range(N), 5]


def test_call_each_needs_shards_of_ours():
    with in_process([partial(AsyncVectorEnv, counters(2), num_workers=0)] * 2) as envs:
        assert envs.call_each("echo", [("a",), ("b",)], env_ids=[2, 3]) == ((0, ("a",), {}), (1, ("b",), {}))


@pytest.mark.parametrize("arguments", [("call", "gravity"), ("get_attr", "gravity"), ("set_attr", "gravity", 1)])
def test_a_shard_that_is_not_made_of_environments_is_reached_by_apply(arguments):
    with in_process([partial(cartpoles, 2)] * 2) as envs:
        with pytest.raises(AttributeError, match=f"CartPoleVectorEnv has no `{arguments[0]}`.*`apply"):
            getattr(envs, arguments[0])(*arguments[1:])
        assert envs.apply(getattr, "gravity") == (9.8, 9.8)


@pytest.mark.parametrize(
    ("num_workers", "sizes"), [(3, [3, 2, 2]), (0, [7]), (9, [1] * 7), (None, None), ("auto", None)]
)
def test_make_vec_cuts_a_batched_environment_into_shards(num_workers, sizes):
    with make_vec("CartPole-v1", 7, "vector_entry_point", {"num_workers": num_workers}, max_episode_steps=3) as envs:
        assert type(envs) is ConcatVectorEnv
        assert [len(rows) for rows in envs.shards] == sizes if sizes else len(envs.shards) == min(usable_cores(), 7)
        assert set(envs.apply(getattr, "max_episode_steps")) == {3}
        with make_vec(envs.spec) as again:
            assert_same_rollout(again, envs, 5)


def test_a_spec_of_gymnasiums_batched_environment_still_gives_single_ones():
    with closing(gymnasium.make_vec("CartPole-v1", 2)) as theirs, make_vec(theirs.spec) as envs:
        assert type(envs) is AsyncVectorEnv


def test_make_vec_refuses_what_has_no_batched_form():
    with pytest.raises(gymnasium.error.Error, match="Pendulum-v1, because it doesn't have a vector entry point"):
        make_vec("Pendulum-v1", 2, "vector_entry_point")
    with pytest.raises(gymnasium.error.Error, match="with the wrappers argument"):
        make_vec("CartPole-v1", 2, "vector_entry_point", wrappers=[gymnasium.wrappers.TimeAwareObservation])


def test_a_vector_environment_in_place_of_a_single_one_is_pointed_here():
    with pytest.raises(TypeError, match="ConcatVectorEnv"):
        AsyncVectorEnv([partial(SyncVectorEnv, counters(2))], num_workers=0)
