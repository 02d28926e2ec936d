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
from spacecodec._engine.protocol.batches cimport EnvIds, alike, ids_of
from spacecodec._engine.protocol.requests cimport BLANK_BUFFER, OP_COUNT, Op, Request, Run, Status, kind_of
from spacecodec._engine.transport.interface cimport Transport
from spacecodec._os.platform cimport now
from spacecodec._wire.values cimport Writer

from gymnasium.error import ClosedEnvironmentError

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


cdef double CHECK_INTERVAL = 0.05  # how often a wait looks for dead and stuck workers

cdef struct Finish:
    double time
    Py_ssize_t env_id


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
        cdef Writer packed
        cdef Op kind = kind_of(op)
        cdef Request request = Request(
            op=op, buffer=0, in_place=False, action_format=action_format, info_format=0,
            has_payload=action_format == 0, in_lock_step=in_lock_step,
            report_each=not in_lock_step or self.timed is not None or self.max_running > 0,
        )
        if kind == Op.CALL:
            for env_id in ids:
                self.requests[env_id] = request
        else:
            self.results.choose_buffers(ids, request, self.requests)
        if self.lost and op == Op.STEP:
            for env_id in self.lost.keys() & ids:
                packed = Writer()
                self.results.observations.tree.pack(self.results.observation(env_id), packed)
                self.batches.request_payloads[env_id] = packed.to_bytes()
                self.requests[env_id].op, self.requests[env_id].has_payload = Op.REVIVE, True
        self.table.fire(ids, Event.ASK, kind)
        if not (self.max_running or self.held.count or self.table.counts[<int>kind][<int>State.BLOCKED]):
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
                is_limited = self.max_running and going.count >= room and self.table.kinds[env_id] != Op.CALL
                may_go = self.table.states[env_id] == State.HELD and not is_limited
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
                stop = alike(requests, start, min(span.stop, self.worker_stops[worker]), sizeof(Request))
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
        """Stop awaiting `ids`. A reply that has yet to come will be dropped."""
        self.table.fire(ids, Event.SETTLE)
        if self.held.count:
            self.held = self.table.pick(self.held, AWAITED)
        if self.table.awaited(Op.STEP):
            self.answered_steps = self.table.pick(self.answered_steps, AWAITED)
        else:
            self.answered_steps.clear()
        return 0

    cdef bint wait(self, Op kind, Py_ssize_t spare, EnvIds chosen, object timeout) except -1:
        """Wait until at most `spare` requests of a kind are unanswered, among `chosen` or else among all.

        Returns False if time ran out.
        """
        cdef double moment = now(), deadline = INFINITY if timeout is None else moment + <double>timeout
        cdef Py_ssize_t wanted = self.missing(kind, spare, chosen)
        while wanted > 0 or moment >= self.next_check and self.table.running():
            self.collect(min(wanted, 1) if self.held.count else wanted, max(min(deadline, self.next_check) - moment, 0))
            moment = now()
            if moment >= self.next_check and self.table.running():
                self.next_check = moment + CHECK_INTERVAL
                self.supervisor.check(self, moment)
            wanted = self.missing(kind, spare, chosen)
            if wanted > 0:
                PyErr_CheckSignals()
                if moment >= deadline:
                    return False
        return True

    cdef Py_ssize_t missing(self, Op kind, Py_ssize_t spare, EnvIds chosen) except? -1:
        if chosen is None:
            return max(self.table.unanswered(kind) - spare, 0)
        return max(self.table.pick(chosen, UNANSWERED, kind).count - spare, 0)

    cdef set look(self):
        """Take in the replies that have come, and replace lost workers, so that a caller who only looks gets on.

        Returns the workers that may not be replaced. They are left for the next wait, which raises at once.
        """
        cdef set doomed = set()
        cdef double moment = now()
        if self.table.running() or self.held.count:
            self.collect(0, 0)
        if moment >= self.next_check and self.table.running():
            doomed = self.supervisor.check(self, moment, may_raise=False)
            self.next_check = 0 if doomed else moment + CHECK_INTERVAL
        return doomed

    cdef int collect(self, Py_ssize_t wanted, double timeout) except -1:
        cdef Py_ssize_t env_id
        self.transport.collect(self.arrived, wanted, timeout)
        if self.closed:
            raise ClosedEnvironmentError("the vector environment was closed during a wait")
        self.table.fire(self.arrived, Event.ANSWER)
        cdef EnvIds steps = self.table.pick(self.arrived, 1 << State.ANSWERED, Op.STEP)
        if not are_in_lock_step(steps, self.requests):
            steps = by_time(steps, self.batches.finish_times)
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
        return {self.workers[env_id] for env_id in self.table.pick(ids_of(range(self.table.size)), WITH_WORKER)}

    def steps_under_way(self):
        """For each worker that is in the middle of a step, the latest time at which that can have begun, and whether
        it is the first of a replacement, which has to wait for the constructors.
        """
        current = {worker: next(iter(posted.values())) for worker, posted in enumerate(self.timed) if posted}
        return {
            worker: (max(posted_at, self.progress_at[worker]), op == Op.REVIVE)
            for worker, (op, posted_at) in current.items() if op == Op.STEP or op == Op.REVIVE
        }

    def withdraw(self, Py_ssize_t worker):
        """Take back the requests of a lost worker, and return them for `repeat`. They are no longer awaited.

        In lock step that includes what it had finished, so that its environments report the loss together. An
        exception is always kept.
        """
        cdef Py_ssize_t env_id
        cdef Request request
        withdrawn = {}
        for env_id in self.env_ranges[worker]:
            request, state = self.requests[env_id], self.table.states[env_id]
            has_failed = self.batches.statuses[env_id] & Status.FAILED
            if AWAITED >> state & 1 and (state != State.ANSWERED or request.in_lock_step and not has_failed):
                op = Op.STEP if request.op == Op.REVIVE else <Op>request.op
                withdrawn[env_id] = op, request.in_lock_step, request.action_format
            self.results.blank_if_torn(env_id)
            has_result = state == State.ANSWERED and not (request.in_lock_step or has_failed)
            if has_result or self.results.last_buffers[env_id] != BLANK_BUFFER:  # the caller has, or will have, an episode
                self.lost[env_id] = False
        self.settle(ids_of(withdrawn))
        self.table.fire(ids_of(self.env_ranges[worker]), Event.LOSE)
        self.transport.forget(worker)
        if self.timed is not None:
            self.timed[worker].clear()
        return withdrawn

    def repeat(self, dict withdrawn):
        """Give withdrawn requests to the worker's replacement."""
        for env_id, (op, in_lock_step, action_format) in withdrawn.items():
            self.ask(ids_of([env_id]), op, in_lock_step, action_format)


cdef bint are_in_lock_step(EnvIds ids, const Request* requests) noexcept:
    for span in ids.spans[:ids.length]:
        while span.start < span.stop:
            if not requests[span.start].in_lock_step:
                return False
            span.start = alike(requests, span.start, span.stop, sizeof(Request))
    return True


cdef EnvIds by_time(EnvIds ids, const double* times):
    cdef bytearray storage = bytearray(ids.count * sizeof(Finish))
    cdef Finish* finishes = <Finish*><char*>storage
    cdef EnvIds ordered = EnvIds.__new__(EnvIds)
    cdef Py_ssize_t env_id, count = 0
    for span in ids.spans[:ids.length]:
        for env_id in range(span.start, span.stop):
            finishes[count], count = Finish(times[env_id], env_id), count + 1
    qsort(finishes, count, sizeof(Finish), compare_times)
    for finish in finishes[:count]:
        ordered.append(finish.env_id, finish.env_id + 1)
    return ordered


cdef int compare_times(const void* one, const void* other) noexcept nogil:
    cdef double difference = (<const Finish*>one).time - (<const Finish*>other).time
    return (difference > 0) - (difference < 0)
