"""The state of each environment's request, and the dispatcher, which posts requests and waits for their replies.

An environment has at most one request with its worker, and a new one waits behind it. So a late reply is never taken
for a later request's, and asking never blocks.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, uint8_t
from libc.stdlib cimport qsort
from libc.string cimport memset

from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.protocol.batches cimport EnvIds, end_of_equal, ids_of
from spacecodec._engine.protocol.requests cimport BLANK_BUFFER, OP_COUNT, Op, Request, Run, Status, awaited_as
from spacecodec._engine.transport.interface cimport Transport
from spacecodec._os.platform cimport now

from itertools import product

from gymnasium.error import ClosedEnvironmentError

TRANSITIONS = {
    State.IDLE: {Event.ASK: State.HELD, Event.SETTLE: State.IDLE, Event.LOSE: State.IDLE},
    State.HELD: {Event.POST: State.RUNNING, Event.SETTLE: State.IDLE, Event.WITHDRAW: State.WITHDRAWN},
    State.RUNNING: {Event.ANSWER: State.ANSWERED, Event.SETTLE: State.ABANDONED, Event.WITHDRAW: State.WITHDRAWN},
    State.ANSWERED: {Event.SETTLE: State.IDLE, Event.WITHDRAW: State.WITHDRAWN, Event.LOSE: State.ANSWERED},
    State.ABANDONED: {
        Event.ASK: State.BLOCKED, Event.ANSWER: State.IDLE, Event.SETTLE: State.ABANDONED, Event.LOSE: State.IDLE,
    },
    State.BLOCKED: {Event.ANSWER: State.HELD, Event.SETTLE: State.ABANDONED, Event.WITHDRAW: State.WITHDRAWN},
    State.WITHDRAWN: {Event.ASK: State.HELD, Event.SETTLE: State.IDLE, Event.LOSE: State.WITHDRAWN},
}
# The marks that each of the other events sets and clears, and those that a state cannot have.
MARKINGS = {
    Event.POLL: (Mark.OUTLASTED, Mark.GIVEN_UP),
    Event.GIVE_UP: (Mark.OUTLASTED | Mark.GIVEN_UP, 0),
    Event.RESUME: (0, Mark.GIVEN_UP),
    Event.KEEP: (Mark.KEPT, 0),
    Event.DROP: (0, Mark.KEPT),
    Event.FAIL: (Mark.RAISED, 0),
    Event.FORGET_FAILURE: (0, Mark.RAISED),
}
UNMARKED = {State.IDLE: Mark.OUTLASTED | Mark.GIVEN_UP, State.ABANDONED: Mark.OUTLASTED}

cdef uint8_t IMPOSSIBLE = 255
cdef EnvIds NOBODY = EnvIds()
cdef double CHECK_INTERVAL = 0.05  # how often a wait looks for dead and stuck workers
# To sort cheap steps more finely would cut a batch into single rows, each posted and copied by itself. Only the ring
# needs the exact order, as it has them side by side in that.
cdef double SAME_TIME = 200e-6

cdef struct Effect:
    uint8_t state
    uint8_t sets
    uint8_t keeps

cdef struct Finish:
    double time
    Py_ssize_t start
    Py_ssize_t stop

cdef Effect effects[<int>EVENT_COUNT][<int>STATE_COUNT]
for _event, _state in product(range(<int>EVENT_COUNT), range(<int>STATE_COUNT)):
    _next = _state if _event in MARKINGS else TRANSITIONS[_state].get(_event, IMPOSSIBLE)
    _sets, _clears = map(int, MARKINGS.get(_event, (0, 0)))
    effects[_event][_state] = Effect(_next, _sets, 255 & ~(STATE_BITS | _clears | int(UNMARKED.get(_next, 0))))


@cython.final
cdef class RequestTable:
    def __init__(self, Py_ssize_t size):
        self.storage, self.everyone = bytearray(2 * size), ids_of(range(size))
        self.states = <uint8_t*><char*>self.storage
        self.ops = self.states + size
        self.counts[0][<int>IDLE] = size

    def __getitem__(self, Py_ssize_t env_id):
        return State(self.storage[:self.everyone.count][env_id] & STATE_BITS)

    cpdef int fire(self, EnvIds ids, Event event, int op=-1) except -1:
        """Move each of `ids` on to its next state. ASK also gives the `op` that the new request is awaited as."""
        cdef uint8_t state, old_op, new_op, marks
        cdef Py_ssize_t start, stop
        cdef Effect effect
        with cython.critical_section(self):  # another thread may give up, or ask what is pending
            for span in ids.spans[:ids.length]:
                stop = span.start
                while stop < span.stop:
                    start, stop = stop, end_of_equal_entries(self, stop, span.stop)
                    state, old_op = self.states[start] & STATE_BITS, self.ops[start]
                    effect, new_op = effects[<int>event][state], old_op if op < 0 else op
                    if effect.state == IMPOSSIBLE:
                        raise impossible(start, event, state)
                    marks = (self.states[start] | effect.sets) & effect.keeps
                    self.marked += ((marks != 0) - (self.states[start] != state)) * (stop - start)
                    memset(self.states + start, effect.state | marks, stop - start)
                    memset(self.ops + start, new_op, stop - start)
                    self.counts[old_op][state] -= stop - start
                    self.counts[new_op][effect.state] += stop - start
        return 0

    cdef EnvIds pick(self, EnvIds ids, int states, int op=-1, int marks=0):
        """Those of `ids` whose state has its bit in `states`, and that have the `op` and the `marks`, if given."""
        cdef EnvIds picked = EnvIds.__new__(EnvIds)
        cdef Py_ssize_t start, stop
        cdef uint8_t state
        for span in ids.spans[:ids.length]:
            stop = span.start
            while stop < span.stop:
                start, stop = stop, end_of_equal_entries(self, stop, span.stop)
                state = self.states[start]
                if states >> (state & STATE_BITS) & 1 and state & marks == marks and op in (-1, self.ops[start]):
                    picked.append(start, stop)
        return picked

    cpdef EnvIds with_marks(self, int marks, int op=-1):
        """The environments that have all of `marks`. With an `op`, only those that are awaited as that."""
        return self.pick(self.everyone, AWAITED if op >= 0 else -1, op, marks) if self.marked else NOBODY

    cpdef Py_ssize_t awaited(self, int op) noexcept:
        """How many requests for `op` the caller has asked for and not yet been given."""
        return self.unanswered(op) + self.counts[op][<int>ANSWERED]

    cpdef Py_ssize_t unanswered(self, int op) noexcept:
        return self.counts[op][<int>HELD] + self.counts[op][<int>RUNNING] + self.counts[op][<int>BLOCKED]

    cpdef Py_ssize_t running(self) noexcept:
        """How many requests the workers have, abandoned ones included."""
        cdef Py_ssize_t op, count = self.abandoned()
        for op in range(<int>OP_COUNT):
            count += self.counts[op][<int>RUNNING]
        return count

    cdef Py_ssize_t abandoned(self) noexcept:
        cdef Py_ssize_t op, count = 0
        for op in range(<int>OP_COUNT):
            count += self.counts[op][<int>ABANDONED] + self.counts[op][<int>BLOCKED]
        return count


cdef object impossible(Py_ssize_t env_id, Event event, int state):
    return AssertionError(f"environment {env_id} cannot {Event(event).name} while {State(state).name}")


cdef inline Py_ssize_t end_of_equal_entries(RequestTable table, Py_ssize_t start, Py_ssize_t stop) noexcept:
    return end_of_equal(table.ops, start, end_of_equal(table.states, start, stop, 1), 1)


@cython.final
cdef class Dispatcher:
    def __init__(self, Transport transport, LastResults results, supervisor, max_concurrency):
        cdef Py_ssize_t num_envs = transport.batches.num_envs, env_id
        self.transport, self.batches, self.results, self.supervisor = transport, transport.batches, results, supervisor
        self.table, self.env_ranges, self.lost = RequestTable(num_envs), self.batches.geometry.env_ranges, {}
        most_at_once = 1 if transport.answers_at_once else num_envs
        self.max_running = max_concurrency if max_concurrency and max_concurrency < most_at_once else 0
        self.held, self.arrived, self.answered_steps = EnvIds(), EnvIds(), EnvIds()
        self.storage = bytearray(num_envs * (sizeof(Request) + 2 * sizeof(int32_t)))
        self.requests = <Request*><char*>self.storage
        self.workers = <int32_t*>(self.requests + num_envs)
        self.worker_stops = self.workers + num_envs
        for worker, env_ids in enumerate(self.env_ranges):
            for env_id in env_ids:
                self.workers[env_id], self.worker_stops[worker] = worker, env_id + 1
                self.batches.step_seconds[env_id] = NAN
        if supervisor.step_timeout is not None:
            self.timed, self.progress_at = [{} for _ in self.env_ranges], [0] * len(self.env_ranges)

    cdef int ask(self, EnvIds ids, Op op, bint in_lock_step, int action_format) except -1:
        """Start requests whose actions or payloads have been written. None of `ids` is awaited."""
        cdef Py_ssize_t env_id
        cdef Request request = Request(
            op=op, buffer=0, in_place=False, action_format=action_format, info_format=0,
            has_payload=action_format == 0, in_lock_step=in_lock_step,
            report_each=not in_lock_step or self.timed is not None or self.max_running > 0,
        )
        if op == Op.CALL:
            for env_id in ids:
                self.requests[env_id] = request
        else:
            self.results.choose_buffers(ids, request, self.requests, self.table.abandoned() > 0)
        if self.lost and op == Op.STEP:
            for env_id in self.lost.keys() & ids:
                self.batches.request_payloads[env_id] = self.results.packed(env_id)
                self.requests[env_id].op, self.requests[env_id].has_payload = Op.RESTART, True
        self.table.fire(ids, Event.ASK, awaited_as(request))
        if not (self.max_running or self.held.count or self.table.counts[<int>awaited_as(request)][<int>State.BLOCKED]):
            return self.post(ids)
        if self.max_running:  # take from each worker in turn, or one would use up the limit on a queue of its own
            ranks = {env_id: env_id - self.env_ranges[self.workers[env_id]].start for env_id in ids}
            ids = ids_of(sorted(ranks, key=ranks.get))
        self.held.extend(ids)
        return self.post_held()

    cdef int post_held(self) except -1:
        """Post every held request that may go."""
        cdef EnvIds going = EnvIds(), staying = EnvIds()
        cdef Py_ssize_t env_id, room = self.max_running - self.table.running()
        for span in self.held.spans[:self.held.length]:
            for env_id in range(span.start, span.stop):
                is_limited = self.max_running and going.count >= room and self.requests[env_id].op != Op.CALL
                may_go = self.table.states[env_id] & STATE_BITS == State.HELD and not is_limited
                (going if may_go else staying).append(env_id, env_id + 1)
        self.held = staying
        return self.post(going) if going.count else 0

    cdef int post(self, EnvIds ids) except -1:
        cdef const Request* requests = self.requests
        cdef Py_ssize_t env_id, start, stop, worker
        cdef Run run
        self.table.fire(ids, Event.POST)
        for span in ids.spans[:ids.length]:
            stop = span.start
            while stop < span.stop:
                start, worker = stop, self.workers[stop]
                stop = end_of_equal(requests, start, min(span.stop, self.worker_stops[worker]), sizeof(Request))
                run = Run(requests[start], start, stop - start)
                self.transport.post(worker, &run)
        if self.lost or self.timed is not None:
            for env_id in ids:
                if env_id in self.lost:
                    self.lost[env_id] = requests[env_id].op != Op.CALL
                if self.timed is not None:
                    self.timed[self.workers[env_id]][env_id] = requests[env_id].op, now()
        try:
            return self.transport.flush()
        finally:
            if self.transport.answers_at_once and not self.closed:
                self.collect(0, 0)

    cdef int settle(self, EnvIds ids) except -1:
        """Stop awaiting `ids`, and take all that are not awaited out of the queues. A late reply will be dropped."""
        self.table.fire(ids, Event.SETTLE)
        if self.held.count:
            self.held = self.table.pick(self.held, AWAITED)
        if self.table.awaited(Op.STEP):
            self.answered_steps = self.table.pick(self.answered_steps, AWAITED)
        else:
            self.answered_steps.clear()
        return 0

    cdef bint wait(self, Op op, Py_ssize_t spare, EnvIds chosen, object timeout) except -1:
        """Wait until at most `spare` requests for `op` are unanswered, among `chosen` or else among all.

        Returns False if time ran out.
        """
        cdef double moment = now(), deadline = INFINITY if timeout is None else moment + <double>timeout
        cdef Py_ssize_t wanted = self.missing(op, spare, chosen)
        while wanted > 0 or moment >= self.next_check and self.table.running():
            self.collect(min(wanted, 1) if self.held.count else wanted, max(min(deadline, self.next_check) - moment, 0))
            moment = now()
            if moment >= self.next_check and self.table.running():
                self.next_check = moment + CHECK_INTERVAL
                self.supervisor.check(self, moment)
            wanted = self.missing(op, spare, chosen)
            if wanted > 0:
                PyErr_CheckSignals()
                if moment >= deadline:
                    return False
        return True

    cdef Py_ssize_t missing(self, Op op, Py_ssize_t spare, EnvIds chosen) except? -1:
        if chosen is None:
            return max(self.table.unanswered(op) - spare, 0)
        return max(self.table.pick(chosen, UNANSWERED, op).count - spare, 0)

    cdef set poll_once(self):
        """Take in the replies that have come, and replace lost workers, so that a caller who only looks gets on.

        Returns the workers that may not be replaced. They are left for the next wait, which raises at once.
        """
        cdef set unreplaceable = set()
        cdef double moment = now()
        if self.table.running() or self.held.count:
            self.collect(0, 0)
        if moment >= self.next_check and self.table.running():
            unreplaceable = self.supervisor.check(self, moment, may_raise=False)
            self.next_check = 0 if unreplaceable else moment + CHECK_INTERVAL
        return unreplaceable

    cdef int wait_once(self, bint may_sleep) except -1:
        """Until there is any reply, the transport's alarm rings, or it is time to look for lost workers."""
        may_sleep &= not self.table.pick(self.table.everyone, 1 << State.ANSWERED).count
        self.collect(may_sleep, max(self.next_check - now(), 0))
        return self.wait(Op.STEP, self.table.everyone.count, None, 0)  # which only looks

    cdef int collect(self, Py_ssize_t wanted, double timeout) except -1:
        cdef Py_ssize_t env_id
        self.transport.collect(self.arrived, wanted, timeout)
        if self.closed:
            raise ClosedEnvironmentError("the vector environment was closed during a wait")
        self.table.fire(self.arrived, Event.ANSWER)
        cdef EnvIds steps = self.table.pick(self.arrived, 1 << State.ANSWERED, Op.STEP)
        if not are_in_lock_step(steps, self.requests):
            steps = by_time(steps, self.batches.finish_times, self.workers, 0 if self.results.wants_ring else SAME_TIME)
        self.answered_steps.extend(steps)
        if self.lost or self.timed is not None:
            for env_id in self.arrived:
                if self.lost.get(env_id) and not self.batches.statuses[env_id] & Status.FAILED:
                    del self.lost[env_id]
                if self.timed is not None:
                    del self.timed[self.workers[env_id]][env_id]
                    self.progress_at[self.workers[env_id]] = now()
        self.arrived.clear()
        return self.post_held() if self.held.count else 0

    def busy_workers(self):
        cdef Py_ssize_t env_id
        with cython.critical_section(self.table):
            busy = self.table.pick(self.table.everyone, WITH_WORKER)
        return {self.workers[env_id] for env_id in busy}

    def steps_under_way(self):
        """For each worker that is in the middle of a step, the latest time at which that can have begun, and whether
        it is the first of a replacement, which has to wait for the constructors.
        """
        current = {worker: next(iter(posted.values())) for worker, posted in enumerate(self.timed) if posted}
        return {
            worker: (max(posted_at, self.progress_at[worker]), op == Op.RESTART)
            for worker, (op, posted_at) in current.items() if op == Op.STEP or op == Op.RESTART
        }

    def withdraw(self, Py_ssize_t worker):
        """Take back the requests of a lost worker. They are no longer awaited, unless `repeat` follows.

        In lock step that includes what it had finished, so that its environments report the loss together. An
        exception is always kept.
        """
        cdef Py_ssize_t env_id
        cdef Request request
        withdrawn = []
        for env_id in self.env_ranges[worker]:
            request, state = self.requests[env_id], self.table.states[env_id] & STATE_BITS
            has_failed = self.batches.statuses[env_id] & Status.FAILED
            if AWAITED >> state & 1 and (state != State.ANSWERED or request.in_lock_step and not has_failed):
                withdrawn.append(env_id)
            self.results.blank_if_torn(env_id)
            has_result = state == State.ANSWERED and not (request.in_lock_step or has_failed or request.op == Op.CALL)
            if has_result or self.results.last_buffers[env_id] != BLANK_BUFFER:  # the caller has an episode, or will
                self.lost[env_id] = False
        self.table.fire(ids_of(withdrawn), Event.WITHDRAW)
        self.table.fire(ids_of(self.env_ranges[worker]), Event.LOSE)
        self.settle(NOBODY)
        self.transport.forget(worker)
        if self.timed is not None:
            self.timed[worker].clear()

    def repeat(self, Py_ssize_t worker):
        """Give the withdrawn requests to the worker's replacement."""
        cdef Request request
        for env_id in self.table.pick(ids_of(self.env_ranges[worker]), 1 << State.WITHDRAWN):
            request = self.requests[<Py_ssize_t>env_id]
            op = Op.STEP if request.op == Op.RESTART else <Op>request.op
            self.ask(ids_of([env_id]), op, request.in_lock_step, request.action_format)


cdef bint are_in_lock_step(EnvIds ids, const Request* requests) noexcept:
    for span in ids.spans[:ids.length]:
        while span.start < span.stop:
            if not requests[span.start].in_lock_step:
                return False
            span.start = end_of_equal(requests, span.start, span.stop, sizeof(Request))
    return True


cdef EnvIds by_time(EnvIds ids, const double* times, const int32_t* workers, double slack):
    """In the order of finishing, but a worker's neighbours that end within `slack` of the first stay one block."""
    cdef bytearray storage = bytearray(ids.count * sizeof(Finish))
    cdef Finish* finishes = <Finish*><char*>storage
    cdef EnvIds ordered = EnvIds.__new__(EnvIds)
    cdef Py_ssize_t start, stop, count = 0
    for span in ids.spans[:ids.length]:
        stop = span.start
        while stop < span.stop:
            start, stop = stop, stop + 1
            while stop < span.stop and workers[stop] == workers[start] and 0 <= times[stop] - times[start] <= slack:
                stop += 1
            finishes[count], count = Finish(times[start], start, stop), count + 1
    qsort(finishes, count, sizeof(Finish), compare_times)
    for finish in finishes[:count]:
        ordered.append(finish.start, finish.stop)
    return ordered


cdef int compare_times(const void* one, const void* other) noexcept nogil:
    cdef double difference = (<const Finish*>one).time - (<const Finish*>other).time
    return (difference > 0) - (difference < 0)
