"""What is pending where: the life of a request, from the caller's asking to its being settled.

A request is held while its environment still runs one that the caller abandoned, or while `max_concurrency` is
reached. So a late reply is never taken for a later request's, and starting a request never blocks.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY

from spacecodec._os.platform cimport now
from spacecodec._engine.protocol.protocol cimport Op
from spacecodec._engine.parent.results cimport Observations
from spacecodec._engine.parent.slot cimport Slot, is_finished, reply_of, request_of
from spacecodec._engine.transport.transport cimport Transport

from array import array

from gymnasium.error import ClosedEnvironmentError

cdef double CHECK_INTERVAL = 0.05  # how often a wait looks for dead and stuck workers


def _rank(Slot slot):
    return slot.rank


def _finish_time(Slot slot):
    return reply_of(slot).finished_at


@cython.final
cdef class Dispatcher:
    def __init__(self, Transport transport, Observations observations, supervisor, max_concurrency):
        self.transport, self.observations, self.supervisor = transport, observations, supervisor
        self.slots, self.backlog, self.arrived, self.finished_steps = transport.slots, [], [], []
        self.max_running = max_concurrency if max_concurrency and max_concurrency < len(self.slots) else 0
        self.times_steps = supervisor.step_timeout is not None
        self.progress_at = array("d", [0] * len(self.slots))

    cdef int begin(self, list slots, Op op, bint in_lock_step) except -1:
        """Start the requests that have been written into `slots`, none of which is awaited."""
        cdef Slot slot
        for slot in slots:
            if slot.lost and op == Op.STEP:
                self.ask_for_revival(slot)
            slot.in_lock_step = in_lock_step
            request_of(slot).eager = not in_lock_step or self.times_steps or self.max_running > 0
        if op != Op.CALL:
            self.observations.choose_frames(slots)
        for slot in slots:
            slot.awaited, slot.held, slot.forsaken = op, True, False
        self.awaited[<int>op] += len(slots)
        self.unfinished[<int>op] += len(slots)
        # Under a limit, take from each worker in turn, or one worker would use it up on a queue of its own.
        self.backlog.extend(sorted(slots, key=_rank) if self.max_running else slots)
        return self.release()

    cdef int ask_for_revival(self, Slot slot) except -1:
        observation = self.observations.single(slot)
        slot.begin_request(Op.REVIVE)
        return self.observations.tree.pack(observation, slot.request)

    cdef int release(self) except -1:
        """Post every held request that may go."""
        cdef Slot slot
        cdef list backlog = self.backlog
        self.backlog = []
        for slot in backlog:
            if slot.running != Op.IDLE or (0 < self.max_running <= self.running and slot.awaited != Op.CALL):
                self.backlog.append(slot)
                continue
            self.transport.post(slot)
            self.serial += 1
            self.running += 1
            slot.held, slot.running, slot.serial = False, <Op>request_of(slot).op, self.serial
            slot.posted_at = now() if self.times_steps else 0
        return self.transport.flush()

    cdef int settle(self, list slots) except -1:
        """Stop awaiting `slots`. A reply that has yet to come will be dropped."""
        cdef Slot slot
        for slot in slots:
            if slot.awaited != Op.IDLE:
                self.awaited[<int>slot.awaited] -= 1
                self.unfinished[<int>slot.awaited] -= not is_finished(slot)
                slot.awaited, slot.held = Op.IDLE, False
        if self.backlog:
            self.backlog = [slot for slot in self.backlog if slot.held]
        if self.awaited[<int>Op.STEP] == 0:
            self.finished_steps.clear()
        else:
            self.finished_steps = [slot for slot in self.finished_steps if slot.awaited == Op.STEP]
        return 0

    cdef bint wait(self, Op op, Py_ssize_t spare, object timeout) except -1:
        """Wait until at most `spare` requests of the kind `op` are unfinished. Returns False if time ran out."""
        cdef double moment = now(), deadline = INFINITY if timeout is None else moment + <double>timeout
        cdef Py_ssize_t wanted
        while self.unfinished[<int>op] > spare or moment >= self.next_check:
            wanted = self.unfinished[<int>op] - spare
            self.transport.collect(
                self.arrived,
                min(wanted, 1) if self.backlog else wanted,
                max(min(deadline, self.next_check) - moment, 0),
            )
            if self.closed:
                raise ClosedEnvironmentError("the vector environment was closed during a wait")
            self.file_replies()
            moment = now()
            if moment >= self.next_check:
                self.next_check = moment + CHECK_INTERVAL
                self.supervisor.check(self)
            if self.unfinished[<int>op] > spare:
                PyErr_CheckSignals()
                if moment >= deadline:
                    return False
        return True

    cdef int file_replies(self) except -1:
        cdef Slot slot
        cdef bint in_lock_step = True
        cdef list steps = []
        for slot in self.arrived:
            if slot.lost and slot.running != Op.CALL and slot.running != Op.STEP:
                slot.lost = reply_of(slot).failed
            slot.running = Op.IDLE
            self.running -= 1
            if self.times_steps:
                self.progress_at[slot.worker] = now()
            if slot.awaited != Op.IDLE and not slot.held:
                self.unfinished[<int>slot.awaited] -= 1
                if slot.awaited == Op.STEP:
                    steps.append(slot)
                    in_lock_step &= slot.in_lock_step
        self.arrived.clear()
        if not in_lock_step:
            steps.sort(key=_finish_time)
        self.finished_steps.extend(steps)
        return self.release() if self.backlog else 0

    def busy_workers(self):
        return {slot.worker for slot in self.slots if (<Slot>slot).running != Op.IDLE}

    def stepping_since(self, double allowance):
        """For each worker that is in the middle of a step, the latest time at which that can have begun.

        The first step of a replacement has to wait for its constructors, and gets an `allowance` for that.
        """
        cdef Slot slot
        current = {}
        for slot in self.slots:
            if slot.running != Op.IDLE and slot.serial < (<Slot>current.setdefault(slot.worker, slot)).serial:
                current[slot.worker] = slot
        return {
            slot.worker: max(slot.posted_at, self.progress_at[slot.worker]) + allowance * (slot.running == Op.REVIVE)
            for slot in current.values() if slot.running == Op.STEP or slot.running == Op.REVIVE
        }

    def withdraw(self, Py_ssize_t worker):
        """Take back the requests of a lost worker, and return them. They are no longer awaited.

        In lock step that includes what it had finished, so that its environments report the loss together. An
        exception is always kept.
        """
        cdef Slot slot
        cdef list mine = [slot for slot in self.slots if slot.worker == worker]
        cdef list requests = [
            (slot, slot.awaited) for slot in mine
            if slot.awaited != Op.IDLE and (not is_finished(slot) or slot.in_lock_step and not reply_of(slot).failed)
        ]
        self.settle([slot for slot, _ in requests])
        self.transport.forget(worker)
        for slot in mine:
            self.running -= slot.running != Op.IDLE
            slot.running, slot.lost = Op.IDLE, slot.last.size > 0
        self.release()
        return requests

    def repeat(self, list requests):
        """Give withdrawn requests to the worker's replacement."""
        cdef Slot slot
        for slot, op in requests:
            self.begin([slot], op, slot.in_lock_step)
