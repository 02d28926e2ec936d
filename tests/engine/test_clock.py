import numpy as np
import pytest

from spacecodec._engine.parent.supervisor import LATE, StepClock


def test_time_in_a_wait_counts_and_no_stop_does():
    clock = StepClock(0, 0)
    for start in (0, 100, 200):
        for moment in np.linspace(start, start + 1, 21):
            clock.look(moment, 0, [0])
    assert clock.seconds_since(0) == pytest.approx(3 + 2 * LATE)
    assert clock.seconds_since(150) == pytest.approx(1)


@pytest.mark.parametrize(("busy", "counted"), [(1, 10), (0.5, 5 + 5 * LATE), (0, 5 * LATE)])
def test_the_callers_absences_count_as_far_as_it_was_at_work_and_always_a_little(busy, counted):
    clock = StepClock(0, 0)
    for moment in range(2, 11, 2):
        clock.look(moment, busy * moment, [0])
    assert clock.seconds_since(0) == pytest.approx(counted)
