"""The saved form: that it comes back whole, and that nothing else is taken for it."""

import json
import os
import shutil
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import spacecodec
from spacecodec.replay import ReplayBuffer
from tests.envs import POINT_MAPPING, PointSpace, nested_space
from tests.helpers import assert_same, run_python, script, times
from tests.replay.oracle import NUMBER, counting, fill, filled
from tests.strategies import fixed_spaces, seeds, unpickled_spaces

PAIR = spaces.Dict({"../up": spaces.Box(0, 1, (3,)), "text": spaces.Text(5)})


def empty_like(replay, capacity=None, num_envs=1, **options):
    return ReplayBuffer(replay.observation_space, replay.action_space, capacity or replay.capacity, num_envs, **options)


def cut_off(oracle):
    for env_id in oracle.last:
        oracle.end(env_id)


@settings(max_examples=times(150))
@given(unpickled_spaces | fixed_spaces, st.none() | unpickled_spaces, st.sampled_from([1, 6, 15, 16, 40]), seeds)
def test_a_loaded_buffer_has_the_newest_transitions_and_goes_on(tmp_path_factory, space, extra, capacity, seed):
    path, random = tmp_path_factory.mktemp("saved"), np.random.default_rng(seed)
    extras, reward_shape = None if extra is None else {"e": extra}, [(), (2,)][seed % 2]
    replay, oracle = filled(space, 15, seed=seed, extras=extras, reward_shape=reward_shape)
    replay.save(path)
    oracle.check_draws(replay, random)
    loaded = filled(space, capacity, 2, calls=seed % 30, extras=extras)[0]
    loaded.load(path)
    cut_off(oracle)
    lost, oracle.capacity = len(oracle.all) - len(oracle.kept), min(capacity, 15)
    oracle.check_draws(loaded, random)
    for _ in fill(loaded, oracle, random, 30, reward_shape):
        oracle.capacity = max(min(capacity, len(oracle.all) - lost), 1)
    oracle.check_draws(loaded, random)


@pytest.mark.parametrize("capacity", [20, 21, 64])
@pytest.mark.parametrize("options", [{}, {"beta": 0.5}, {"stack": 3, "n_step": 2}, {"stack": 3, "beta": 1}], ids=str)
def test_the_same_draws_follow(tmp_path, capacity, options):
    replay, oracle = filled(nested_space(), calls=150)
    if "beta" in options:
        replay.set_priorities(range(len(oracle.all)), np.random.default_rng(0).uniform(0, 9, len(oracle.all)))
    replay.sample(5)
    replay.save(tmp_path / "saved")
    loaded = empty_like(replay, capacity, 3, directory=tmp_path)
    loaded.load(str(tmp_path / "saved"))
    first = spacecodec.read(nested_space(), spacecodec.allocate(nested_space(), 3))
    for each in (replay, loaded):
        each.start(first)
    assert_same(loaded.sample(50, **options), replay.sample(50, **options))
    if capacity == 20:
        for each in (replay, loaded):
            each.add([0] * 3, [0] * 3, first, [False] * 3, [False] * 3)
        assert_same(loaded.sample(50, **options), replay.sample(50, **options))


def test_an_empty_buffer_is_saved_too(tmp_path):
    counting(5, 0).save(tmp_path)
    (replay := counting(5, 3)).load(tmp_path)
    assert len(replay) == 0


class Mission(spaces.Space):
    VALUES = ["a\nb\r\u2028\ud83d\ude00", None, (1, [2.5, True]), {"k": np.float16(1), 3: np.eye(2)}, 10**30, -np.inf]

    def sample(self):
        return self.VALUES[self.np_random.integers(len(self.VALUES))]


class MappedPoints(PointSpace):
    pass


def test_custom_values_are_saved_if_they_are_plain_or_registered_and_never_as_pickles(tmp_path):
    spacecodec.register(MappedPoints, **POINT_MAPPING)
    keyed = spaces.Sequence(spaces.Dict({frozenset("a"): MappedPoints()}))
    replay, oracle = filled(spaces.Tuple([Mission(), MappedPoints(), keyed]), 40)
    replay.save(tmp_path)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(TypeError, match=r"no pickles.*Point.*spacecodec\.register"):
        filled(PointSpace())[0].save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == before
    (loaded := empty_like(replay)).load(tmp_path)
    cut_off(oracle)
    oracle.check_all(loaded)


def test_version_1_goes_on_loading():
    space = spaces.Dict(image=spaces.Box(0, 255, (2,), np.uint8), words=spaces.Sequence(spaces.Text(3)))
    replay = ReplayBuffer(space, spaces.Discrete(9), 9, extras={"path": spaces.Sequence(NUMBER, stack=True)})
    replay.load(Path(__file__).parent / "saved-1")
    batch = replay.sample(12, n_step=2, gamma=0.5, beta=1)
    assert batch.ids.tolist() == [1, 3, 3, 1, 2, 5, 2, 4, 5, 2, 2, 5]
    for row, i in enumerate(batch.ids):  # it was terminated at 2, and saved at 5
        steps = 1 if i in (2, 5) else 2
        assert batch.observations["image"][row].tolist() == [i, i // 3]
        assert batch.next_observations["words"][row] == ("é",) * (i + steps)
        assert (batch.actions[row], batch.extras["path"][row].tolist()) == (i, list(range(i)))
        assert (batch.rewards[row], batch.weights[row]) == (i + (steps - 1) * (i + 1) / 2, batch.ids.min() / i)
        assert (batch.terminations[row], batch.truncations[row]) == (i < 3, i > 3)
    assert set(replay.sample(60, stack=2).ids) == {2, 3, 4, 5}


def manifest_of(path):
    return json.loads((path / "manifest.json").read_text())


def file_of(path, name):
    return path / manifest_of(path)["files"][name]["name"]


def edit(path, change):
    """As one who knows the format would: the checksums are right afterwards."""
    manifest = manifest_of(path)
    for entry in manifest["files"].values():
        entry["crc32"] = zlib.crc32((path / entry["name"]).read_bytes())
    del manifest["crc32"]
    change(manifest)
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (path / "manifest.json").write_text(json.dumps(manifest))


def setting(**values):
    return lambda path: edit(path, lambda manifest: manifest.update(values))


def rewriting(name, change):
    def damage(path):
        np.save(file_of(path, name), change(np.load(file_of(path, name))))
        edit(path, lambda manifest: None)

    return damage


def changing(find, change):
    return lambda path: find(path).write_bytes(change(find(path).read_bytes()))


def last_file(path):
    return file_of(path, "rewards")


def the_manifest(path):
    return path / "manifest.json"


TEXT = "observations['text']"
DAMAGES = {
    "rewards-.* is missing": lambda path: last_file(path).unlink(),
    "manifest.json is missing": lambda path: the_manifest(path).unlink(),
    "not a directory": shutil.rmtree,
    "not as `save` writes it: TypeError": setting(highest_priority=[]),
    "of rewards, is cut short": changing(last_file, lambda data: data[:-1]),
    "of rewards, is cut short or altered": changing(last_file, lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "manifest.json is not JSON": changing(the_manifest, lambda data: data[:-9]),
    "not JSON": changing(the_manifest, lambda data: b"[" * 100_000),
    "not that of a saved replay buffer": changing(the_manifest, lambda data: b"[]"),
    "manifest.json has been altered": changing(the_manifest, lambda data: data.replace(b'"added": ', b'"added": 1')),
    "version 2, and this spacecodec reads 1": setting(version=2),
    "counts are impossible": setting(transitions=-1),
    r"not an array of bool with the shape \(10000000000000,\)": setting(
        transitions=10**13, observations=10**13, added=10**13
    ),
    "do not link": setting(observations=10**13),
    "not an array of float64": setting(reward_shape=[10**13]),
    "not as `save` writes it": setting(generator=None),
    "priorities are out of range": setting(highest_priority=-1),
    "not a name that `save` gives": lambda path: edit(path, lambda m: m["files"]["rewards"].update(name="../x.npy")),
    "do not link the": rewriting("observation_rows", lambda rows: rows[::-1]),
    "of actions, is not an array of int64": rewriting("actions", lambda actions: actions.astype(object)),
    "values, and not": rewriting(TEXT, lambda text: np.frombuffer(b'"a"\n', np.uint8)),
    "expected a str": rewriting(TEXT, lambda text: np.frombuffer(b"1\n", np.uint8)),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_save_names_the_cause_and_changes_nothing(tmp_path, message):
    filled(PAIR, seed=1)[0].save(tmp_path / "saved")
    DAMAGES[message](tmp_path / "saved")
    replay, twin = filled(PAIR)[0], filled(PAIR)[0]
    with pytest.raises((ValueError, FileNotFoundError), match=f"saved cannot be loaded.*{message}"):
        replay.load(tmp_path / "saved")
    assert_same(replay.sample(30, n_step=2), twin.sample(30, n_step=2))
    assert os.listdir(tmp_path) in (["saved"], [])


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (spaces.Sequence(spaces.Discrete(4)), {}, r"Discrete 4 from 0\) in the buffer, and Sequence \(Discrete 3"),
        (spaces.Dict(a=NUMBER), {}, r"observations\['a'\] is Box int64 \[\] in the buffer, and absent"),
        (spaces.Sequence(spaces.Discrete(3)), {"extras": {"e": NUMBER}}, r"extras\['e'\]"),
    ],
)
def test_other_spaces_are_refused(tmp_path, space, options, message):
    filled(spaces.Sequence(spaces.Discrete(3)))[0].save(tmp_path)
    with pytest.raises(ValueError, match=f"The spaces differ.*{message}"):
        filled(space, **options)[0].load(tmp_path)


@pytest.mark.parametrize("name", ["model.npy", "manifest.json"])
def test_a_directory_that_is_no_saved_buffer_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match="is not a saved buffer" if path.is_dir() else name):
            counting(5, 3).save(path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_save_replaces_only_the_files_of_the_one_before(tmp_path):
    counting(5, 3).save(tmp_path)
    (tmp_path / "model.npy").touch()
    counting(5, 4).save(tmp_path)
    names = [entry["name"] for entry in manifest_of(tmp_path)["files"].values()]
    assert set(os.listdir(tmp_path)) == {*names, "manifest.json", "model.npy"}


KILLED_SAVE = """
    import os, sys
    from tests.replay.oracle import counting

    def count(event, arguments):
        global left
        left -= event in ("open", "os.rename", "os.remove") and sys.argv[1] in str(arguments[0])
        if left == 0:
            os._exit(0)

    replay, left = counting(9, 7), int(sys.argv[2])
    sys.addaudithook(count)
    replay.save(sys.argv[1])
"""


@pytest.mark.parametrize("event", range(1, 27, 1 if times(100) == 100 else 6))
def test_a_save_that_is_killed_leaves_one_that_is_whole(tmp_path, event):
    path, replay = tmp_path / "saved", counting(9, 3)
    if event % 5:
        replay.save(path)
    run_python(script(tmp_path, KILLED_SAVE), str(path), str(event))
    if event % 5 or (path / "manifest.json").exists():
        replay.load(path)
        batch = replay.sample(200)
        assert set(batch.observations) in (set(range(3)), set(range(7)))
    replay.save(path)
    assert len(os.listdir(path)) == len(manifest_of(path)["files"]) + 1


@pytest.mark.needs("resource limits")
def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    source = """
        import os, resource, sys
        import numpy as np, pytest
        from gymnasium import spaces
        from spacecodec.replay import ReplayBuffer
        from tests.replay.oracle import counting

        counting(9, 3).save(path := sys.argv[1])
        before, large = sorted(os.listdir(path)), counting(5000, 5000)
        in_files = ReplayBuffer(spaces.Text(9), spaces.Discrete(2), 5, directory=path)
        in_files.start([""])
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(OSError, match="too large"):
            large.save(path)
        with pytest.raises(OSError, match="too large"):
            in_files.add(0, 0, "long" * 100, False, False)
        large.load(path)
        assert (sorted(os.listdir(path)), len(large), len(in_files)) == (before, 3, 0)
    """
    run_python(script(tmp_path, source), str(tmp_path / "saved"))


def test_neither_a_second_writer_nor_a_signals_handler_can_come_between(tmp_path):
    source = """
        import sys, pytest
        from tests.replay.oracle import counting

        def come_between(event, arguments):
            if event == "os.rename":
                with pytest.raises(BlockingIOError, match="Another save is writing"):
                    counting(9, 5).save(sys.argv[1])
                with pytest.raises(RuntimeError, match="saving or loading"):
                    replay.add(0, 0, 0, False, False)
                print("refused")

        replay = counting(9, 3)
        sys.addaudithook(come_between)
        replay.save(sys.argv[1])
        replay.load(sys.argv[1])
        print(len(replay))
    """
    assert run_python(script(tmp_path, source), str(tmp_path / "saved")).stdout.split() == ["refused", "3"]


def test_a_load_that_another_save_overtakes_gives_the_newer_one(tmp_path):
    source = """
        import sys
        from tests.replay.oracle import counting

        def overtake(event, arguments):
            if event == "open" and "actions-" in str(arguments[0]):
                opened.append(event)
                if len(opened) == 2:  # it has been checked, and is now to be read
                    counting(9, 5).save(sys.argv[1])

        replay, opened = counting(9, 3), []
        replay.save(sys.argv[1])
        sys.addaudithook(overtake)
        replay.load(sys.argv[1])
        print(len(replay))
    """
    assert run_python(script(tmp_path, source), str(tmp_path / "saved")).stdout.split() == ["5"]


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    counting(9, 3, directory="~/files").save("~/saved")
    (replay := counting(9, 0)).load("~/saved")
    assert (len(replay), sorted(os.listdir(tmp_path))) == (3, ["files", "saved"])


def test_saving_and_loading_make_no_second_copy(tmp_path):
    replay, frame = ReplayBuffer(spaces.Box(0, 255, (400_000,), np.uint8), NUMBER, 100), np.empty(400_000, np.uint8)
    replay.start(frame)
    for step in range(100):
        frame[:] = step
        replay.add(0, 0, frame, False, False)
    tracemalloc.start()
    try:
        replay.save(tmp_path)
        replay.load(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    batch = replay.sample(20)
    assert peak < 100 * 400_000 / 5
    assert (batch.next_observations == batch.ids[:, None]).all()
