"""The state of each environment's request.

An environment has at most one request with its worker, and a new one waits behind it. So a late reply is never taken
for a later request's, and asking never blocks.
"""

cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memset

from spacecodec._engine.protocol.ids cimport EnvIds, alike
from spacecodec._engine.protocol.requests cimport OP_COUNT

TRANSITIONS = {
    State.IDLE: {Event.ASK: State.HELD, Event.SETTLE: State.IDLE, Event.LOSE: State.IDLE},
    State.HELD: {Event.POST: State.RUNNING, Event.SETTLE: State.IDLE},
    State.RUNNING: {Event.ANSWER: State.ANSWERED, Event.SETTLE: State.ABANDONED},
    State.ANSWERED: {Event.SETTLE: State.IDLE, Event.LOSE: State.ANSWERED},
    State.ABANDONED: {
        Event.ASK: State.BLOCKED, Event.ANSWER: State.IDLE, Event.SETTLE: State.ABANDONED, Event.LOSE: State.IDLE,
    },
    State.BLOCKED: {Event.ANSWER: State.HELD, Event.SETTLE: State.ABANDONED},
}

cdef uint8_t IMPOSSIBLE = 255
cdef uint8_t next_states[<int>EVENT_COUNT][<int>STATE_COUNT]

for _event in range(<int>EVENT_COUNT):
    for _state in range(<int>STATE_COUNT):
        next_states[_event][_state] = TRANSITIONS[_state].get(_event, IMPOSSIBLE)


@cython.final
cdef class RequestTable:
    def __init__(self, Py_ssize_t size):
        self.storage, self.size = bytearray(2 * size), size
        self.states = <uint8_t*><char*>self.storage
        self.kinds = self.states + size
        self.counts[0][<int>IDLE] = size

    def __getitem__(self, Py_ssize_t env_id):
        return State(self.storage[:self.size][env_id])

    cpdef int fire(self, EnvIds ids, Event event, int kind=-1) except -1:
        """Move each of `ids` on to its next state. ASK also gives the `kind` of the new request."""
        cdef uint8_t state, old_kind, new_kind, new_state
        cdef Py_ssize_t start, stop
        for span in ids.spans[:ids.length]:
            stop = span.start
            while stop < span.stop:
                start, stop = stop, end_of_alike(self, stop, span.stop)
                state, old_kind = self.states[start], self.kinds[start]
                new_state, new_kind = next_states[<int>event][state], old_kind if kind < 0 else kind
                if new_state == IMPOSSIBLE:
                    raise AssertionError(f"environment {start} cannot {Event(event).name} while {State(state).name}")
                with cython.critical_section(self):  # for a thread that asks what is pending
                    memset(self.states + start, new_state, stop - start)
                    memset(self.kinds + start, new_kind, stop - start)
                self.counts[old_kind][state] -= stop - start
                self.counts[new_kind][new_state] += stop - start
        return 0

    cdef EnvIds pick(self, EnvIds ids, int states, int kind=-1):
        """Those of `ids` whose state has its bit in `states`, and whose request is of a `kind` if one is given."""
        cdef EnvIds picked = EnvIds.__new__(EnvIds)
        cdef Py_ssize_t start, stop
        for span in ids.spans[:ids.length]:
            stop = span.start
            while stop < span.stop:
                start, stop = stop, end_of_alike(self, stop, span.stop)
                if states >> self.states[start] & 1 and kind in (-1, self.kinds[start]):
                    picked.append(start, stop)
        return picked

    cpdef Py_ssize_t awaited(self, int kind) noexcept:
        """How many requests of a kind the caller has asked for and not yet been given."""
        return self.unanswered(kind) + self.counts[kind][<int>ANSWERED]

    cpdef Py_ssize_t unanswered(self, int kind) noexcept:
        return self.counts[kind][<int>HELD] + self.counts[kind][<int>RUNNING] + self.counts[kind][<int>BLOCKED]

    cpdef Py_ssize_t running(self) noexcept:
        """How many requests the workers have, abandoned ones included."""
        cdef Py_ssize_t kind, count = 0
        for kind in range(<int>OP_COUNT):
            count += self.counts[kind][<int>RUNNING] + self.counts[kind][<int>ABANDONED]
            count += self.counts[kind][<int>BLOCKED]
        return count


cdef inline Py_ssize_t end_of_alike(RequestTable table, Py_ssize_t start, Py_ssize_t stop) noexcept:
    return alike(table.kinds, start, alike(table.states, start, stop, 1), 1)
