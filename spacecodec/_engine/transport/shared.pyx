"""The transport over shared memory, where both sides see the same batches and only runs and payloads have to move.

After the batches come the Signals, a queue of runs for each worker, and two mailboxes for each environment. A payload
that does not fit its mailbox leaves IN_MESSAGE there, and goes as a message.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t, uint32_t, uint8_t
from libc.string cimport memcpy, memset

from spacecodec._engine.protocol.batches cimport Batches, EnvIds, bits_in
from spacecodec._engine.protocol.requests cimport Run, Status
from spacecodec._engine.transport.interface cimport MessageQueues, Transport, WorkerEnd
from spacecodec._os.platform cimport (
    Handle, MemoryFile, add, await_ring, give_way, load, map_file, now, publish, round_up, sc_ring, sleep, spread,
    store, swap, swap_if, wake,
)

from collections import deque

from spacecodec._os.cores import allowed_cores, has_quota_for
from spacecodec._os.system import new_memory

cdef int64_t IN_MESSAGE = -1
cdef uint32_t ANYONE = 0xFFFFFFFFu

# In seconds.
cdef double SPIN = 0.002
cdef double STALL = 0.0015  # a yield this long gave a whole time slice to something that does not yield back
cdef double WAKE_UP = 100e-6  # for each worker on a core. A shorter stall than all of theirs is no reason to sleep
cdef double SPREAD_INTERVAL = 0.004
cdef double SIGNAL_CHECK = 0.5  # a signal that lands on another thread does not end a sleep
cdef double MESSAGE_POLL = 0.001
cdef double LONG_PAUSE = 200e-6
cdef double MIN_BACKOFF = 0.001, MAX_BACKOFF = 1, RELAPSE = 0.015

cdef struct Counter:
    uint32_t value
    uint32_t changed_at  # in microseconds, which wrap around

# Each group of words has 128 bytes to itself, as processors fetch cache lines in pairs.
cdef struct CommonWords:
    uint32_t wake_ups  # every worker that sleeps on a word takes this one, so that one system call wakes any number
    uint32_t closing
    uint32_t may_spin
    uint32_t least_stall  # in microseconds
    uint32_t _parent_writes[28]
    Counter finished  # of replies; only a hint of when to look at the workers' own counts
    uint32_t wake_at
    uint32_t parent_waits
    uint32_t parent_asleep
    uint32_t stalls  # counts the times that spinning lost a core to some other program
    uint32_t _workers_write[26]

cdef struct WorkerWords:
    Counter posted  # runs
    uint32_t _parent_writes[30]
    uint32_t answered  # environments
    uint32_t asleep  # 0, or `asleep_after` the runs that it has taken
    uint32_t _worker_writes[30]


@cython.final
cdef class SpinPolicy:
    """Allows spinning only while nothing else wants the cores.

    The caller may, if its turns between steps are long. So does another program, if yields have stalled: there a
    sleeper is given the core back at once, while a spinner waits for a time slice to end. Without `has_quota`,
    spinning would use up the CPU time that the environments need.
    """

    cdef bint has_quota
    cdef double collected_at  # when the parent last looked for replies, until its next request
    cdef double usual_pause
    cdef uint32_t stalls_seen
    cdef double backoff
    cdef double calm_at

    def __init__(self, bint has_quota=True):
        self.has_quota = has_quota

    cpdef void note_collection(self, double moment) noexcept:
        """The caller's turn starts at the last `moment` given before its next request."""
        self.collected_at = moment

    cdef void note_request(self, double moment) noexcept:
        if self.collected_at:
            self.usual_pause += (min(moment - self.collected_at, 4 * LONG_PAUSE) - self.usual_pause) / 8
            self.collected_at = 0

    cpdef bint allows_spinning(self, double moment, uint32_t stalls) noexcept:
        """Asked at each request. `stalls` counts the times that spinning has made a wait late."""
        if stalls != self.stalls_seen and moment > self.calm_at:
            self.backoff = min(4 * self.backoff, MAX_BACKOFF) if moment < self.calm_at + RELAPSE else MIN_BACKOFF
            self.calm_at = moment + self.backoff
        self.stalls_seen = stalls
        self.note_request(moment)
        return self.has_quota and self.usual_pause < LONG_PAUSE and moment > self.calm_at


@cython.final
cdef class Signals:
    """The words in shared memory by which the parent and the workers wait for each other.

    Both waits go to sleep in the same way: say so, look once more, and only then sleep. The other side does its work
    and then looks for sleepers. With sequentially consistent atomics one of the two sees the other.

    A worker's bell may be its socket, where a ring must never fall among the bytes of a message. So the parent rings
    only for a worker that has taken all earlier runs, and with them all their messages, and before it sends the next.
    Whoever clears `asleep` decides: if that is the parent, it rings exactly once, and the worker waits for that.
    """

    cdef CommonWords* common
    cdef WorkerWords* workers
    cdef Py_ssize_t count
    cdef double next_spread
    cdef Handle parent_bell
    cdef Handle own_bell  # in a worker
    cdef MessageQueues channels  # in the parent, with the workers' bells

    # The parent's side.

    cdef uint32_t publish_runs(self, Py_ssize_t worker, uint32_t before, uint32_t posted, double moment) noexcept:
        """Returns the bit to pass to `wake_workers` if the worker is asleep, and else 0."""
        cdef WorkerWords* words = self.workers + worker
        publish(&words.posted.changed_at, micros(moment))
        store(&words.posted.value, posted)
        if not load(&words.asleep) or not swap_if(&words.asleep, asleep_after(before), 0):
            return 0
        self.channels.ring(worker)
        return sleeper_bit(worker)

    cdef void wake_workers(self, uint32_t sleepers) noexcept:
        add(&self.common.wake_ups, 1)
        wake(&self.common.wake_ups, sleepers)

    cdef void ask_to_close(self) noexcept:
        """Tell every worker to stop once it has finished its current request. Their sockets are shut already."""
        cdef Py_ssize_t worker
        store(&self.common.closing, True)
        for worker in range(self.count):
            if load(&self.workers[worker].asleep):  # one that is being started has a config to read
                self.channels.ring(worker)
        self.wake_workers(ANYONE)

    cdef void await_replies(self, uint32_t wake_at, double timeout) noexcept:
        """Wait until the count of replies reaches `wake_at`. A signal can end the wait early."""
        cdef CommonWords* common = self.common
        cdef double since = now()
        with nogil:
            publish(&common.wake_at, wake_at)
            publish(&common.parent_waits, True)
            self.spin(&common.finished, wake_at, since, min(timeout, SPIN))
            if not reached(load(&common.finished.value), wake_at):
                store(&common.parent_asleep, True)
                if not reached(load(&common.finished.value), wake_at):
                    sleep(&common.parent_asleep, True, ANYONE, self.parent_bell, max(since + timeout - now(), 0))
                store(&common.parent_asleep, False)
            publish(&common.parent_waits, False)

    # A worker's side.

    cdef bint await_work(self, Py_ssize_t worker, uint32_t taken) except -1:
        """Wait until more than `taken` runs have been posted. Returns False if the worker should stop instead."""
        cdef CommonWords* common = self.common
        cdef WorkerWords* words = self.workers + worker
        cdef double since = now()
        with nogil:
            self.spin(&words.posted, taken + 1, since, SPIN)
        while load(&words.posted.value) == taken and not load(&common.closing):
            with nogil:
                self.sleep_until_work(worker, taken)
            PyErr_CheckSignals()
        # Only with a request in hand, when the caller is waiting for us and cannot be pinning us.
        if since > self.next_spread and load(&common.may_spin):
            self.next_spread = since + SPREAD_INTERVAL
            spread(worker, self.count)
        return not load(&common.closing)

    cdef void sleep_until_work(self, Py_ssize_t worker, uint32_t taken) noexcept nogil:
        cdef WorkerWords* words = self.workers + worker
        cdef uint32_t wake_ups = load(&self.common.wake_ups)
        cdef bint has_ring = False
        store(&words.asleep, asleep_after(taken))
        if load(&words.posted.value) == taken and not load(&self.common.closing):
            has_ring = sleep(&self.common.wake_ups, wake_ups, sleeper_bit(worker), self.own_bell, SIGNAL_CHECK)
        if not swap(&words.asleep, 0) and not has_ring:
            await_ring(self.own_bell)

    cdef bint announce(self, uint32_t count, Handle bell, double moment) noexcept:
        """Count `count` more replies. If that is all that the parent sleeps for, wake it and return True."""
        cdef CommonWords* common = self.common
        publish(&common.finished.changed_at, micros(moment))
        cdef uint32_t finished = add(&common.finished.value, count)
        if load(&common.parent_asleep) and reached(finished, load(&common.wake_at)):
            if swap(&common.parent_asleep, False):
                sc_ring(bell)
                wake(&common.parent_asleep, ANYONE)
                return True
        return False

    cdef bint keeps_parent_waiting(self) noexcept:
        """Whether the parent has its replies and has not gone on. It may have yielded its core to this worker."""
        cdef CommonWords* common = self.common
        if not load(&common.parent_waits) or not load(&common.may_spin):
            return False
        return reached(load(&common.finished.value), load(&common.wake_at))

    cdef void spin(self, Counter* counter, uint32_t goal, double since, double limit) noexcept nogil:
        """Wait for a while for `counter` to reach `goal`, and report a stall if spinning made us late for it."""
        cdef double before = since, moment = since
        while not reached(load(&counter.value), goal):
            if moment - since >= limit or not load(&self.common.may_spin):
                return
            give_way()  # with more processes than cores, a bare spin would starve those that have work
            before, moment = moment, now()
        cdef int32_t least = self.common.least_stall
        if 1e6 * (moment - before) > least and <int32_t>(micros(moment) - load(&counter.changed_at)) > least:
            add(&self.common.stalls, 1)


cdef inline bint reached(uint32_t count, uint32_t goal) noexcept nogil:
    return <int32_t>(count - goal) >= 0  # the count wraps around


cdef inline uint32_t micros(double moment) noexcept nogil:
    return <uint32_t><int64_t>(1e6 * moment)


cdef inline uint32_t asleep_after(uint32_t runs) noexcept nogil:
    return 2 * runs + 1  # never 0


cdef inline uint32_t sleeper_bit(Py_ssize_t worker) noexcept nogil:
    return 1u << (worker % 32)


@cython.final
cdef class SharedMemory:
    cdef Py_ssize_t signals_at, queues_at, mailboxes_at, nbytes
    cdef Py_ssize_t request_room, reply_room
    cdef Batches batches
    cdef Signals signals
    cdef object parent_bell  # owns the handle
    cdef char* data

    def __init__(self, geometry):
        cdef Py_ssize_t num_envs = sum(map(len, geometry.env_ranges)), workers = len(geometry.env_ranges)
        # An odd number of lines from one mailbox to the next spreads them over the cache's sets.
        self.request_room = round_up(geometry.request_room, 256)
        self.reply_room = round_up(geometry.reply_room, 256) + 128
        self.signals_at = max(geometry.ends)
        self.queues_at = self.signals_at + sizeof(CommonWords) + workers * sizeof(WorkerWords)
        self.mailboxes_at = round_up(self.queues_at + num_envs * sizeof(Run), 128)
        self.nbytes = self.mailboxes_at + num_envs * (self.request_room + self.reply_room)

    cdef int attach(self, object geometry, MemoryFile file, object parent_bell) except -1:
        self.batches, self.signals = Batches(geometry, map_file(file, self.nbytes)), Signals()
        self.parent_bell, self.signals.parent_bell = parent_bell, parent_bell.fileno()
        self.data, self.signals.count = self.batches.memory.data, len(geometry.env_ranges)
        self.signals.common = <CommonWords*>(self.data + self.signals_at)
        self.signals.workers = <WorkerWords*>(self.signals.common + 1)
        return 0

    cdef inline int64_t* request_box(self, Py_ssize_t env_id) noexcept:
        return <int64_t*>(self.data + self.mailboxes_at + env_id * (self.request_room + self.reply_room))

    cdef inline int64_t* reply_box(self, Py_ssize_t env_id) noexcept:
        return <int64_t*>(<char*>self.request_box(env_id) + self.request_room)


cdef inline bint fill(int64_t* box, Py_ssize_t room, bytes payload) noexcept:
    box[0] = len(payload) if len(payload) <= room - 8 else IN_MESSAGE
    if box[0] != IN_MESSAGE:
        memcpy(box + 1, <const char*>payload, len(payload))
    return box[0] != IN_MESSAGE


cdef inline bytes contents(int64_t* box):
    return (<char*>(box + 1))[:box[0]]


@cython.final
cdef class RunQueue:
    """One side's place in a worker's runs. Each of them has an unanswered environment, so they cannot overflow."""

    cdef Py_ssize_t worker
    cdef WorkerWords* words
    cdef Run* runs
    cdef Py_ssize_t length, head, tail
    cdef uint32_t pushed, published, popped  # counts of runs
    cdef uint32_t answered  # a count of environments
    cdef uint32_t done  # of the run at the head
    cdef object in_messages  # the environments whose payloads are still to come that way, in order

    def __init__(self, SharedMemory memory, Py_ssize_t worker):
        env_ids = memory.batches.geometry.env_ranges[worker]
        self.worker, self.words, self.in_messages = worker, memory.signals.workers + worker, deque()
        self.runs, self.length = <Run*>(memory.data + memory.queues_at) + <Py_ssize_t>env_ids.start, len(env_ids)

    cdef inline void push(self, const Run* run) noexcept:
        self.runs[self.tail] = run[0]
        self.tail, self.pushed = self.after(self.tail), self.pushed + 1

    cdef inline void pop(self) noexcept:
        self.head, self.popped, self.done = self.after(self.head), self.popped + 1, 0

    cdef inline Py_ssize_t after(self, Py_ssize_t position) noexcept:
        return position + 1 if position + 1 < self.length else 0


@cython.final
cdef class SharedTransport(Transport):
    cdef SharedMemory memory
    cdef Signals signals
    cdef SpinPolicy policy
    cdef list queues
    cdef list unpublished
    cdef Py_ssize_t in_messages
    cdef object their_bell
    cdef uint32_t is_alarmed

    def __init__(self, MessageQueues channels, geometry, parent_bell, their_bell):
        self.messages, self.memory, self.their_bell = channels, SharedMemory(geometry), their_bell
        self.policy = SpinPolicy(has_quota_for(len(geometry.env_ranges) + 1))
        self.file = new_memory(self.memory.nbytes)
        self.memory.attach(geometry, self.file, parent_bell)
        self.memory.signals.channels = channels
        self.batches, self.signals, self.unpublished = self.memory.batches, self.memory.signals, []
        self.signals.common.least_stall = micros(max(STALL, WAKE_UP * self.signals.count / <double>allowed_cores()))
        self.queues = [RunQueue(self.memory, worker) for worker in range(self.signals.count)]

    def ask_to_close(self):
        self.signals.ask_to_close()

    def make_alarm(self):
        self.policy.has_quota = False  # the other thread wants a core

        def alarm():
            store(&self.is_alarmed, True)
            self.signals.announce(self.batches.num_envs, self.their_bell.fileno(), now())

        return alarm

    def forget(self, Py_ssize_t worker):
        self.messages.forget(worker)
        self.in_messages -= len((<RunQueue>self.queues[worker]).in_messages)
        self.queues[worker] = RunQueue(self.memory, worker)
        memset(self.signals.workers + worker, 0, sizeof(WorkerWords))

    cdef void note_turn(self, bint is_callers) noexcept:
        if is_callers:
            self.policy.note_collection(now())
        else:
            self.policy.note_request(now())

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        cdef RunQueue queue = <RunQueue>self.queues[worker]
        cdef Py_ssize_t env_id
        if run.request.has_payload:
            for env_id in range(run.first, run.first + run.count):
                payload = self.batches.request_payloads[env_id]
                if not fill(self.memory.request_box(env_id), self.memory.request_room, payload):
                    self.messages.outbox.append((worker, payload))
        if queue.pushed == queue.published:
            self.unpublished.append(queue)
        queue.push(run)
        return 0

    cdef int flush(self) except -1:
        cdef RunQueue queue
        cdef double moment = now()
        cdef uint32_t sleepers = 0, may_spin = self.policy.allows_spinning(moment, load(&self.signals.common.stalls))
        if load(&self.signals.common.may_spin) != may_spin:
            store(&self.signals.common.may_spin, may_spin)
        for queue in self.unpublished:
            sleepers |= self.signals.publish_runs(queue.worker, queue.published, queue.pushed, moment)
            queue.published = queue.pushed
        del self.unpublished[:]
        if sleepers:
            self.signals.wake_workers(sleepers)
        if self.messages.outbox:
            self.messages.exchange(-1, 0)
        return 0

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        # Read before the workers' counts: each reply that they do not show yet will raise it, so we never oversleep.
        cdef uint32_t finished = load(&self.signals.common.finished.value)
        wanted -= self.scan(answered) + (wanted if load(&self.is_alarmed) and swap(&self.is_alarmed, False) else 0)
        if self.in_messages or self.messages.is_sending or self.messages.outbox:
            self.messages.exchange(min(timeout, MESSAGE_POLL) if wanted > 0 else 0, 1)
            self.scan(answered)  # a message must not overtake its IN_MESSAGE
            while self.messages.inbox:
                worker, payload = self.messages.inbox.popleft()
                env_id = (<RunQueue>self.queues[worker]).in_messages.popleft()
                self.batches.reply_payloads[env_id] = bytes(payload)
                self.in_messages -= 1
                answered.append(env_id, env_id + 1)
        elif wanted > 0:
            self.signals.await_replies(finished + wanted, timeout)
            self.scan(answered)
        self.policy.note_collection(now())
        return 0

    cdef Py_ssize_t scan(self, EnvIds answered) except -1:
        cdef Py_ssize_t before = answered.count
        cdef RunQueue queue
        cdef uint32_t count, step
        for queue in self.queues:
            count = 0 if queue.popped == queue.published else load(&queue.words.answered) - queue.answered
            while count:
                step = min(count, queue.runs[queue.head].count - queue.done)
                self.note_replies(queue, queue.runs[queue.head].first + queue.done, step, answered)
                count, queue.answered, queue.done = count - step, queue.answered + step, queue.done + step
                if queue.done == queue.runs[queue.head].count:
                    queue.pop()
        return answered.count - before

    cdef int note_replies(self, RunQueue queue, Py_ssize_t first, Py_ssize_t count, EnvIds answered) except -1:
        cdef const uint8_t* statuses = self.batches.statuses
        cdef Py_ssize_t env_id, end = first + count
        for env_id in range(first, end if bits_in(statuses, first, end) & Status.HAS_PAYLOAD else first):
            if not statuses[env_id] & Status.HAS_PAYLOAD:
                continue
            if self.memory.reply_box(env_id)[0] != IN_MESSAGE:
                self.batches.reply_payloads[env_id] = contents(self.memory.reply_box(env_id))
            else:
                answered.append(first, env_id)
                queue.in_messages.append(env_id)
                first, self.in_messages = env_id + 1, self.in_messages + 1
        return answered.append(first, end)


@cython.final
cdef class SharedEnd(WorkerEnd):
    cdef SharedMemory memory
    cdef object channel
    cdef RunQueue queue
    cdef uint32_t unannounced

    def __init__(self, geometry, MemoryFile file not None, channel, parent_bell, Py_ssize_t worker):
        self.memory, self.channel = SharedMemory(geometry), channel
        self.memory.attach(geometry, file, parent_bell)
        self.memory.signals.own_bell = channel.bell.fileno()
        self.batches, self.queue = self.memory.batches, RunQueue(self.memory, worker)

    cdef bint next_run(self, Run* run) except -1:
        cdef RunQueue queue = self.queue
        cdef Py_ssize_t env_id
        if queue.popped == queue.published:
            if not self.memory.signals.await_work(queue.worker, queue.popped):
                return False
            queue.published, self.lap_start = load(&queue.words.posted.value), now()
        run[0] = queue.runs[queue.head]
        queue.pop()
        if run.request.has_payload:
            for env_id in range(run.first, run.first + run.count):
                if self.memory.request_box(env_id)[0] != IN_MESSAGE:
                    self.batches.request_payloads[env_id] = contents(self.memory.request_box(env_id))
                elif (message := self.channel.receive()) is not None:
                    self.batches.request_payloads[env_id] = bytes(message)
                else:
                    return False
            self.lap_start = now()
        return True

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        cdef bytes payload = self.batches.pop_reply(env_id)
        cdef bint fits = payload is None or fill(self.memory.reply_box(env_id), self.memory.reply_room, payload)
        cdef bint is_last = env_id + 1 == run.first + run.count, took_time = payload is not None
        cdef Signals signals = self.memory.signals
        self.queue.answered += 1
        publish(&self.queue.words.answered, self.queue.answered)
        self.unannounced += 1 if fits else self.batches.num_envs  # enough to wake the parent, who must empty the pipe
        if run.request.report_each or not fits or is_last:
            took_time |= signals.announce(self.unannounced, signals.parent_bell, self.lap_start)
            self.unannounced = 0
        if not fits:
            self.channel.send(payload)
        if run.request.report_each and signals.keeps_parent_waiting():
            if not is_last or self.queue.popped != load(&self.queue.words.posted.value):  # else it yields as it waits
                give_way()
                took_time = True
        if took_time:
            self.lap_start = now()
        return not load(&signals.common.closing)
