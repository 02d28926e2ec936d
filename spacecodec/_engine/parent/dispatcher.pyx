"""Moves requests through their states: it posts them when they may go, and waits for their replies."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint8_t
from libc.stdlib cimport qsort
from libc.string cimport memcmp

from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.parent.table cimport Event, RequestTable, State, is_awaited, is_with_worker
from spacecodec._engine.protocol.ids cimport EnvIds, append_run, empty_ids, ids_of
from spacecodec._engine.protocol.requests cimport BLANK_BUFFER, Op, Request, Run, Status
from spacecodec._engine.transport.interface cimport Transport
from spacecodec._os.platform cimport now
from spacecodec._wire.stream cimport Writer

from gymnasium.error import ClosedEnvironmentError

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
        self.max_running = max_concurrency if max_concurrency and max_concurrency < num_envs else 0
        self.held, self.arrived, self.answered_steps = empty_ids(num_envs), empty_ids(num_envs), empty_ids(num_envs)
        self.storage = bytearray(num_envs * (sizeof(Request) + sizeof(int32_t)))
        self.requests = <Request*><char*>self.storage
        self.workers = <int32_t*>(self.requests + num_envs)
        for worker, env_ids in enumerate(self.env_ranges):
            for env_id in env_ids:
                self.workers[env_id] = worker
        if supervisor.step_timeout is not None:
            self.timed, self.progress_at = [{} for _ in self.env_ranges], [0] * len(self.env_ranges)

    cdef int ask(self, EnvIds ids, Op kind, bint in_lock_step, int action_format) except -1:
        """Start requests whose actions or payloads have been written. None of `ids` is awaited."""
        cdef Py_ssize_t env_id
        cdef Writer packed
        cdef Request request = Request(
            op=kind, buffer=0, in_place=False, action_format=action_format, info_format=0,
            has_payload=action_format == 0, in_lock_step=in_lock_step,
            report_each=not in_lock_step or self.timed is not None or self.max_running > 0,
        )
        if kind == Op.CALL:
            for env_id in ids.data[:ids.count]:
                self.requests[env_id] = request
        else:
            self.results.choose_buffers(ids, request, self.requests)
        if self.lost and kind == Op.STEP:
            for env_id in self.lost.keys() & ids:
                packed = Writer()
                self.results.observations.tree.pack(self.results.observation(env_id), packed)
                self.batches.request_payloads[env_id] = packed.to_bytes()
                self.requests[env_id].op, self.requests[env_id].has_payload = Op.REVIVE, True
        self.table.fire(ids, Event.ASK, kind)
        if not self.max_running and self.table.running() == 0 and self.held.count == 0:
            return self.post(ids)
        if self.max_running:  # take from each worker in turn, or one would use up the limit on a queue of its own
            ranks = {env_id: env_id - self.env_ranges[self.workers[env_id]].start for env_id in ids}
            ids = ids_of(sorted(ranks, key=ranks.get))
        for env_id in ids.data[:ids.count]:
            append_run(self.held, env_id, 1)
        return self.release()

    cdef int release(self) except -1:
        """Post every held request that may go."""
        cdef EnvIds going = empty_ids(self.held.count)
        cdef Py_ssize_t i, env_id, staying = 0, running = self.table.running()
        for i in range(self.held.count):
            env_id = self.held.data[i]
            is_limited = 0 < self.max_running <= running + going.count and self.table.kinds[env_id] != Op.CALL
            if self.table.states[env_id] == State.HELD and not is_limited:
                append_run(going, env_id, 1)
            else:
                self.held.data[staying], staying = env_id, staying + 1
        self.held.count = staying
        return self.post(going) if going.count else 0

    cdef int post(self, EnvIds ids) except -1:
        cdef const Request* requests = self.requests
        cdef Py_ssize_t i = 0, env_id, count, most
        cdef Run run
        self.table.fire(ids, Event.POST)
        while i < ids.count:
            env_id, count, most = ids.data[i], 1, ids.count - i
            while count < most and ids.data[i + count] == env_id + count:
                if self.workers[env_id + count] != self.workers[env_id]:
                    break
                if memcmp(requests + env_id + count, requests + env_id, sizeof(Request)):
                    break
                count += 1
            run, i = Run(requests[env_id], env_id, count), i + count
            self.transport.post(self.workers[env_id], &run)
        if self.lost or self.timed is not None:
            for env_id in ids.data[:ids.count]:
                if env_id in self.lost:
                    self.lost[env_id] = requests[env_id].op != Op.CALL
                if self.timed is not None:
                    self.timed[self.workers[env_id]][env_id] = requests[env_id].op, now()
        return self.transport.flush()

    cdef int settle(self, EnvIds ids) except -1:
        """Stop awaiting `ids`. A reply that has yet to come will be dropped."""
        self.table.fire(ids, Event.SETTLE)
        keep_awaited(self.held, self.table.states)
        if self.table.awaited(Op.STEP):
            keep_awaited(self.answered_steps, self.table.states)
        else:
            self.answered_steps.count = 0
        return 0

    cdef bint wait(self, Op kind, Py_ssize_t spare, object timeout) except -1:
        """Wait until at most `spare` requests of a kind are unanswered. Returns False if time ran out."""
        cdef double moment = now(), deadline = INFINITY if timeout is None else moment + <double>timeout
        cdef Py_ssize_t wanted
        while self.table.unanswered(kind) > spare or moment >= self.next_check and self.table.running():
            wanted = self.table.unanswered(kind) - spare
            self.transport.collect(
                self.arrived,
                min(wanted, 1) if self.held.count else wanted,
                max(min(deadline, self.next_check) - moment, 0),
            )
            if self.closed:
                raise ClosedEnvironmentError("the vector environment was closed during a wait")
            self.file_replies()
            moment = now()
            if moment >= self.next_check and self.table.running():
                self.next_check = moment + CHECK_INTERVAL
                self.supervisor.check(self)
            if self.table.unanswered(kind) > spare:
                PyErr_CheckSignals()
                if moment >= deadline:
                    return False
        return True

    cdef int file_replies(self) except -1:
        cdef EnvIds arrived = self.arrived, steps = self.answered_steps
        cdef const uint8_t* states = self.table.states
        cdef const uint8_t* kinds = self.table.kinds
        cdef Py_ssize_t env_id, before = steps.count, count = steps.count
        cdef bint in_lock_step = True
        self.table.fire(arrived, Event.ANSWER)
        for env_id in arrived.data[:arrived.count]:
            if states[env_id] == State.ANSWERED and kinds[env_id] == Op.STEP:
                steps.data[count], count = env_id, count + 1
                in_lock_step &= self.requests[env_id].in_lock_step
        steps.count = count
        if self.lost or self.timed is not None:
            for env_id in arrived.data[:arrived.count]:
                if self.lost.get(env_id) and not self.batches.statuses[env_id] & Status.FAILED:
                    del self.lost[env_id]
                if self.timed is not None:
                    del self.timed[self.workers[env_id]][env_id]
                    self.progress_at[self.workers[env_id]] = now()
        arrived.count = 0
        if not in_lock_step:
            sort_by_time(steps.data + before, count - before, self.batches.finish_times)
        return self.release() if self.held.count else 0

    def busy_workers(self):
        cdef Py_ssize_t env_id
        return {self.workers[env_id] for env_id in range(self.table.size) if is_with_worker(self.table.states[env_id])}

    def stepping_since(self, double allowance):
        """For each worker that is in the middle of a step, the latest time at which that can have begun.

        The first step of a replacement has to wait for its constructors, and gets an `allowance` for that.
        """
        current = {worker: next(iter(posted.values())) for worker, posted in enumerate(self.timed) if posted}
        return {
            worker: max(posted_at, self.progress_at[worker]) + allowance * (op == Op.REVIVE)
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
            if is_awaited(state) and (state != State.ANSWERED or request.in_lock_step and not has_failed):
                withdrawn[env_id] = self.table.kinds[env_id], request.in_lock_step, request.action_format
            self.results.blank_if_torn(env_id)
            if self.results.homes[env_id] != BLANK_BUFFER:
                self.lost[env_id] = False
        self.settle(ids_of(withdrawn))
        self.table.fire(ids_of(self.env_ranges[worker]), Event.LOSE)
        self.transport.forget(worker)
        if self.timed is not None:
            self.timed[worker].clear()
        return withdrawn

    def repeat(self, dict withdrawn):
        """Give withdrawn requests to the worker's replacement."""
        for env_id, (kind, in_lock_step, action_format) in withdrawn.items():
            self.ask(ids_of([env_id]), kind, in_lock_step, action_format)


cdef void keep_awaited(EnvIds ids, const uint8_t* states) noexcept:
    cdef Py_ssize_t i, kept = 0
    for i in range(ids.count):
        if is_awaited(states[ids.data[i]]):
            ids.data[kept], kept = ids.data[i], kept + 1
    ids.count = kept


cdef int sort_by_time(Py_ssize_t* env_ids, Py_ssize_t count, const double* times) except -1:
    cdef bytearray storage = bytearray(count * sizeof(Finish))
    cdef Finish* finishes = <Finish*><char*>storage
    for i in range(count):
        finishes[i] = Finish(times[env_ids[i]], env_ids[i])
    qsort(finishes, count, sizeof(Finish), compare_times)
    for i in range(count):
        env_ids[i] = finishes[i].env_id
    return 0


cdef int compare_times(const void* one, const void* other) noexcept nogil:
    cdef double difference = (<const Finish*>one).time - (<const Finish*>other).time
    return (difference > 0) - (difference < 0)
