"""Random calls, after each of which `is_first` and `is_transition` must agree with the environments' own logs."""

import itertools
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.helpers import times
from tests.vector.logging_envs import AGENTS, DIE, FAIL, Logging, entries

N = 3
ALL = list(range(N))
FAILURES = ["step", "step and recv", "send", "send_reset", "reset"]
subsets = st.lists(st.sampled_from(ALL), unique=True, min_size=1)
is_ours = precondition(lambda self: hasattr(self.envs, "pending_ids"))


class Machine(RuleBasedStateMachine):
    """Its ids are those of environments. `size` is the number of rows that each has."""

    def __init__(self, make, env_class, may_restart):
        super().__init__()
        self.folder, self.may_restart = tempfile.TemporaryDirectory(), may_restart
        self.paths = [Path(self.folder.name, str(env_id)) for env_id in ALL]
        self.envs = make([partial(env_class, *each) for each in zip(self.paths, [1, 2, 5], strict=True)])
        self.size, self.is_by_agent = self.envs.num_envs // N, isinstance(self.envs.single_action_space, spaces.Dict)
        self.serials, self.sent, self.last_numbers = itertools.count(1), {}, [0] * N
        self.expected = np.zeros((N, self.size, 2), bool)
        self.flags_agree()

    def teardown(self):
        self.receive(None)
        self.envs.close()
        self.folder.cleanup()

    def rows(self, ids):
        return [env_id * self.size + agent for env_id in ids for agent in range(self.size)]

    def actions(self, ids, odd=None):
        """Each is used once, so a log tells whether it was taken. `odd` has other ones for some environments."""
        self.sent.update({env_id: (odd or {}).get(env_id) or next(self.serials) for env_id in ids})
        batch = np.repeat([self.sent[env_id] for env_id in ids], self.size)
        return dict.fromkeys(AGENTS, batch) if self.is_by_agent else batch

    def note(self, ids, observations, rewards=None, rows=None):
        """What the logs say of the rows that have come. `rows` are their places in the batches."""
        numbers, paid = [each["stays"] if isinstance(each, dict) else each for each in (observations, rewards)]
        for row, env_id in zip(rows or range(len(ids)), ids, strict=True):
            log, number, action = entries(self.paths[env_id]), numbers[row * self.size], self.sent.pop(env_id, None)
            is_answered = action is not None and paid[row * self.size] == action
            (step,) = [entry for entry in log if entry["action"] == action] if is_answered else [None]
            seen = log[number - 1] if number > self.last_numbers[env_id] else None  # a restart repeats the last
            self.last_numbers[env_id] = max(number, self.last_numbers[env_id])
            if self.size == 1:
                self.expected[env_id] = bool(seen and seen["action"] is None), bool(step)
            else:
                appeared = set(seen["acting"]) - set(seen["acted"]) if seen else ()
                self.expected[env_id] = [(name in appeared, bool(step and name in step["acted"])) for name in AGENTS]

    def receive(self, count):
        if self.sent:
            steps = self.envs.recv(count and min(count, len(self.sent)) * self.size)
            ids = (steps.env_ids[:: self.size] // self.size).tolist()
            self.note(ids, *steps[:2])
            assert np.stack([steps.is_first, steps.is_transition], 1).tolist() == self.flat(ids)

    def flat(self, ids):
        return self.expected[ids].reshape(-1, 2).tolist()

    @initialize()
    def start(self):
        self.reset(ALL)

    @rule(ids=subsets)
    def reset(self, ids):
        if ids := [env_id for env_id in sorted(ids) if env_id not in self.sent]:
            observations, _ = self.envs.reset(options={"reset_mask": np.isin(ALL, ids).repeat(self.size)})
            self.note(ids, observations, rows=ids)

    @rule(count=st.integers(1, 6))
    def step(self, count, odd=None):
        self.receive(None)
        for _ in range(count):
            self.note(ALL, *self.envs.step(self.actions(ALL, odd))[:2])
            self.flags_agree()

    @is_ours
    @rule(ids=subsets, resets=st.booleans())
    def send(self, ids, resets):
        if ids := [env_id for env_id in ids if env_id not in self.sent]:
            self.envs.send_reset(self.rows(ids)) if resets else self.envs.send(self.actions(ids), self.rows(ids))
            self.sent.update(dict.fromkeys(ids) if resets else {})

    @is_ours
    @rule(count=st.none() | st.integers(1, N))
    def recv(self, count):
        self.receive(count)

    @is_ours
    @rule(env_id=st.sampled_from(ALL), how=st.sampled_from(FAILURES))
    def fail(self, env_id, how):
        """A call that raises gives no row, so it changes neither flag."""
        self.receive(None)
        self.reset([env_id])
        attempts = {
            "send": lambda: (self.envs.send(self.actions(ALL, {env_id: FAIL})), self.envs.recv()),
            "send_reset": lambda: (self.envs.send_reset(self.rows([env_id]), options={"fail": True}), self.envs.recv()),
            "reset": lambda: self.envs.reset(options={"fail": True}),
        }
        with pytest.raises(KeyError, match="the simulator broke"):
            attempts.get(how, lambda: self.envs.step(self.actions(ALL, {env_id: FAIL})))()
        self.flags_agree()
        self.sent.pop(env_id, None)
        self.sent.clear() if how == "step" else self.receive(None)
        self.reset(ALL if how in ("step", "reset") else [env_id])

    @precondition(lambda self: self.may_restart)
    @rule(env_id=st.sampled_from(ALL), in_lock_step=st.booleans())
    def crash(self, env_id, in_lock_step):
        self.receive(None)
        self.reset([env_id])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if in_lock_step:
                self.step(1, {env_id: DIE})
            else:
                self.envs.send(self.actions(ALL, {env_id: DIE}))
                self.receive(None)
        assert any("was replaced" in str(warning.message) for warning in caught)

    @invariant()
    def flags_agree(self):
        assert np.stack([self.envs.is_first, self.envs.is_transition], 1).tolist() == self.flat(ALL)


def tour(machine):
    """Every rule in each of its forms, of which a few random runs would miss some."""
    machine.start()
    machine.step(6)
    machine.reset([0, 2])
    if hasattr(machine.envs, "pending_ids"):
        machine.send([2, 0], resets=False)
        machine.send([1], resets=True)
        machine.recv(2)
        for how in FAILURES:
            machine.fail(1, how)
            machine.step(2)
    for in_lock_step in (True, False) if machine.may_restart else ():
        machine.crash(2, in_lock_step)
        machine.flags_agree()
        machine.step(2)
    machine.teardown()


def check_row_kinds(make, env_class=Logging, may_restart=True, examples=30, steps=20):
    tour(Machine(make, env_class, may_restart))
    options = settings(max_examples=times(examples), stateful_step_count=steps)
    run_state_machine_as_test(lambda: Machine(make, env_class, may_restart), settings=options)
