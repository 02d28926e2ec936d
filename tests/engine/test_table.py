import numpy as np
import pytest

from spacecodec._engine.parent.dispatcher import TRANSITIONS, Event, Mark, RequestTable, State
from spacecodec._engine.protocol.batches import ids_of

STEP, RESET, CALL = range(3)
ONE = ids_of([0])


def after(*events):
    table = RequestTable(1)
    for event in events:
        table.fire(ONE, event, *[STEP] * (event == Event.ASK))
    return table


def test_a_request_is_awaited_from_its_asking_until_it_is_settled():
    events = [Event.ASK, Event.POST, Event.ANSWER, Event.SETTLE]
    tables = [after(*events[:count]) for count in range(1, 5)]
    assert [table[0] for table in tables] == [State.HELD, State.RUNNING, State.ANSWERED, State.IDLE]
    counts = [(table.awaited(STEP), table.unanswered(STEP), table.running()) for table in tables]
    assert counts == [(1, 1, 0), (1, 1, 1), (1, 0, 0), (0, 0, 0)]


def test_the_reply_to_an_abandoned_request_answers_no_later_one():
    table = after(Event.ASK, Event.POST, Event.SETTLE)
    table.fire(ONE, Event.ASK, RESET)
    with pytest.raises(AssertionError, match="cannot POST while BLOCKED"):
        table.fire(ONE, Event.POST)
    table.fire(ONE, Event.ANSWER)
    assert (table[0], table.awaited(STEP), table.unanswered(RESET), table.running()) == (State.HELD, 0, 1, 0)


def test_losing_a_worker_frees_an_abandoned_request_and_keeps_an_answer():
    assert after(Event.ASK, Event.POST, Event.SETTLE, Event.LOSE)[0] == State.IDLE
    assert after(Event.ASK, Event.POST, Event.ANSWER, Event.LOSE)[0] == State.ANSWERED


def marks(table):
    return {mark for mark in Mark if len(table.with_marks(mark))}


RUNNING = Event.ASK, Event.POST


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ((Event.GIVE_UP,), set()),
        ((*RUNNING, Event.GIVE_UP), {Mark.OUTLASTED, Mark.GIVEN_UP}),
        ((*RUNNING, Event.GIVE_UP, Event.ANSWER), {Mark.OUTLASTED, Mark.GIVEN_UP}),
        ((*RUNNING, Event.GIVE_UP, Event.POLL), {Mark.OUTLASTED}),
        ((*RUNNING, Event.GIVE_UP, Event.RESUME), {Mark.OUTLASTED}),
        ((*RUNNING, Event.GIVE_UP, Event.ANSWER, Event.SETTLE), set()),
        # The new request has outlasted nothing, but its worker is still busy with what was given up.
        ((*RUNNING, Event.GIVE_UP, Event.SETTLE, Event.ASK), {Mark.GIVEN_UP}),
        ((*RUNNING, Event.POLL, Event.WITHDRAW, Event.LOSE, Event.ASK), {Mark.OUTLASTED}),
        ((Event.KEEP, *RUNNING, Event.ANSWER, Event.SETTLE), {Mark.KEPT}),
        ((Event.KEEP, Event.FAIL, Event.DROP), {Mark.RAISED}),
        ((Event.FAIL, Event.FORGET_FAILURE), set()),
    ],
)
def test_a_mark_lasts_as_long_as_what_it_is_about(events, expected):
    assert marks(after(*events)) == expected


@pytest.mark.parametrize("state", TRANSITIONS)
def test_settling_and_then_losing_ends_any_request(state):
    assert TRANSITIONS[TRANSITIONS[state][Event.SETTLE]][Event.LOSE] == State.IDLE


def test_runs_of_environments_move_and_are_counted_as_single_ones_are():
    random, table = np.random.default_rng(0), RequestTable(12)
    states, kinds, seen = [State.IDLE] * 12, [STEP] * 12, set()
    for _ in range(3000):
        event, kind = Event(int(random.integers(Event.LOSE + 1))), int(random.integers(3))
        order = range(12) if random.random() < 0.7 else random.permutation(12).tolist()
        ids = [i for i in order if event in TRANSITIONS[states[i]] and random.random() < 0.8]
        table.fire(ids_of(ids), event, *[kind] * (event == Event.ASK))
        for i in ids:
            states[i], kinds[i] = TRANSITIONS[states[i]][event], kind if event == Event.ASK else kinds[i]
        unawaited = State.IDLE, State.ABANDONED, State.WITHDRAWN
        awaited = [kind for state, kind in zip(states, kinds, strict=True) if state not in unawaited]
        assert [table[i] for i in range(12)] == states
        assert [table.awaited(kind) for kind in (STEP, RESET, CALL)] == [awaited.count(kind) for kind in range(3)]
        assert table.running() == sum(state in (State.RUNNING, State.ABANDONED, State.BLOCKED) for state in states)
        seen.update(states)
    assert seen == set(TRANSITIONS)
