from spacecodec._engine.transport.shared import SpinPolicy


def take_turns(policy, start, pause, count):
    """Whether spinning is allowed after each of some turns of the caller's, a second apart."""
    verdicts = []
    for moment in range(start, start + count):
        policy.note_collection(moment)
        verdicts.append(policy.allows_spinning(moment + pause, 0))
    return verdicts


def test_spinning_stops_while_the_callers_turns_are_long_and_then_resumes():
    policy = SpinPolicy()
    assert all(take_turns(policy, 1, 50e-6, 30))
    assert not any(take_turns(policy, 100, 0.01, 30)[3:])
    assert all(take_turns(policy, 200, 50e-6, 30)[15:])


def test_one_long_turn_does_not_stop_it():
    assert take_turns(SpinPolicy(), 1, 0.9, 1) == [True]


def test_stalls_in_a_row_stop_it_for_ever_longer_up_to_a_second():
    policy, moment, pauses = SpinPolicy(), 1.0, []
    for stalls in range(1, 9):
        start = moment
        while not policy.allows_spinning(moment, stalls):
            moment += 1e-4
        pauses.append(round(moment - start - 5e-5, 3))
    assert pauses == [0.001, 0.004, 0.016, 0.064, 0.256, 1, 1, 1]
    assert [policy.allows_spinning(moment + delay, 9) for delay in (5, 5.002)] == [False, True]


def test_under_a_tight_quota_it_never_starts():
    assert not any(take_turns(SpinPolicy(has_quota=False), 1, 50e-6, 30))
