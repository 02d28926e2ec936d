import numpy as np
import pytest

from spacecodec._engine.parent.clock import StepClock


def watch(clock, start, end, waiting_since):
    for moment in np.arange(start, end + 0.01, 0.05):
        clock.look(moment, waiting_since, [0])


def test_time_in_a_wait_counts_and_every_stop_in_it_does_not():
    clock = StepClock(0)
    for start in (0, 100, 200):
        watch(clock, start, start + 1, waiting_since=0)
    assert clock.seconds_since(0) == pytest.approx(3)
    assert clock.seconds_since(150) == pytest.approx(1)


def test_of_the_callers_absences_only_the_longest_is_left_out():
    clock = StepClock(0)
    for moment in (2, 4, 104, 106):
        clock.look(moment, moment, [0])
    assert clock.seconds_since(0) == 6
