"""The transport over shared memory, where both sides see the same batches and only runs and payloads have to move.

After the batches come the Signals, a ring of runs for each worker, and two mailboxes for each environment. A payload
that does not fit its mailbox leaves IN_MESSAGE there, and goes as a message.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.ids cimport EnvIds, bits_in
from spacecodec._engine.protocol.requests cimport Run, Status
from spacecodec._engine.transport.channel cimport Channel, Channels
from spacecodec._engine.transport.interface cimport Transport, WorkerEnd
from spacecodec._engine.transport.signals cimport CommonWords, Signals, WorkerWords
from spacecodec._engine.transport.spinning cimport SpinPolicy
from spacecodec._os.memory cimport MemoryFile, map_file, round_up
from spacecodec._os.platform cimport load, now, publish, store

from collections import deque

from spacecodec._os.cores import has_quota_for
from spacecodec._os.system import new_memory


cdef enum:
    IN_MESSAGE = -1

cdef double MESSAGE_POLL = 0.001


@cython.final
cdef class SharedMemory:
    cdef Py_ssize_t signals_at, rings_at, mailboxes_at, nbytes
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
        self.rings_at = self.signals_at + sizeof(CommonWords) + workers * sizeof(WorkerWords)
        self.mailboxes_at = round_up(self.rings_at + num_envs * sizeof(Run), 128)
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
cdef class Ring:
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
        self.runs, self.length = <Run*>(memory.data + memory.rings_at) + <Py_ssize_t>env_ids.start, len(env_ids)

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
    cdef list rings
    cdef list unpublished
    cdef Py_ssize_t in_messages

    def __init__(self, Channels channels, geometry, parent_bell):
        self.messenger, self.memory = channels, SharedMemory(geometry)
        self.policy = SpinPolicy(has_quota_for(len(geometry.env_ranges) + 1))
        self.file = new_memory(self.memory.nbytes)
        self.memory.attach(geometry, self.file, parent_bell)
        self.memory.signals.channels = channels
        self.batches, self.signals, self.unpublished = self.memory.batches, self.memory.signals, []
        self.rings = [Ring(self.memory, worker) for worker in range(self.signals.count)]

    def dismiss(self):
        self.signals.dismiss()

    def forget(self, Py_ssize_t worker):
        self.messenger.forget(worker)
        self.in_messages -= len((<Ring>self.rings[worker]).in_messages)
        self.rings[worker] = Ring(self.memory, worker)
        memset(self.signals.workers + worker, 0, sizeof(WorkerWords))

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        cdef Ring ring = <Ring>self.rings[worker]
        cdef Py_ssize_t env_id
        if run.request.has_payload:
            for env_id in range(run.first, run.first + run.count):
                payload = self.batches.request_payloads[env_id]
                if not fill(self.memory.request_box(env_id), self.memory.request_room, payload):
                    self.messenger.outbox.append((worker, payload))
        if ring.pushed == ring.published:
            self.unpublished.append(ring)
        ring.push(run)
        return 0

    cdef int flush(self) except -1:
        cdef Ring ring
        cdef double moment = now()
        cdef uint32_t sleepers = 0, may_spin = self.policy.allows_spinning(moment, load(&self.signals.common.stalls))
        if load(&self.signals.common.may_spin) != may_spin:
            store(&self.signals.common.may_spin, may_spin)
        for ring in self.unpublished:
            sleepers |= self.signals.publish_runs(ring.worker, ring.published, ring.pushed, moment)
            ring.published = ring.pushed
        del self.unpublished[:]
        if sleepers:
            self.signals.wake_workers(sleepers)
        if self.messenger.outbox:
            self.messenger.exchange(-1, 0)
        return 0

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        # Read before the workers' counts: each reply that they do not show yet will raise it, so we never oversleep.
        cdef uint32_t finished = load(&self.signals.common.finished.value)
        wanted -= self.scan(answered)
        if self.in_messages or self.messenger.is_sending or self.messenger.outbox:
            self.messenger.exchange(min(timeout, MESSAGE_POLL) if wanted > 0 else 0, 1)
            self.scan(answered)  # a message must not overtake its IN_MESSAGE
            while self.messenger.inbox:
                worker, payload = self.messenger.inbox.popleft()
                env_id = (<Ring>self.rings[worker]).in_messages.popleft()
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
        cdef Ring ring
        cdef uint32_t count, step
        for ring in self.rings:
            count = 0 if ring.popped == ring.published else load(&ring.words.answered) - ring.answered
            while count:
                step = min(count, ring.runs[ring.head].count - ring.done)
                self.take_replies(ring, ring.runs[ring.head].first + ring.done, step, answered)
                count, ring.answered, ring.done = count - step, ring.answered + step, ring.done + step
                if ring.done == ring.runs[ring.head].count:
                    ring.pop()
        return answered.count - before

    cdef int take_replies(self, Ring ring, Py_ssize_t first, Py_ssize_t count, EnvIds answered) except -1:
        cdef const uint8_t* statuses = self.batches.statuses
        cdef Py_ssize_t env_id, end = first + count
        for env_id in range(first, end if bits_in(statuses, first, end) & Status.HAS_PAYLOAD else first):
            if not statuses[env_id] & Status.HAS_PAYLOAD:
                continue
            if self.memory.reply_box(env_id)[0] != IN_MESSAGE:
                self.batches.reply_payloads[env_id] = contents(self.memory.reply_box(env_id))
            else:
                answered.append(first, env_id)
                ring.in_messages.append(env_id)
                first, self.in_messages = env_id + 1, self.in_messages + 1
        return answered.append(first, end)


@cython.final
cdef class SharedEnd(WorkerEnd):
    cdef SharedMemory memory
    cdef Channel channel
    cdef Ring ring
    cdef uint32_t unannounced

    def __init__(self, geometry, MemoryFile file not None, Channel channel, parent_bell, Py_ssize_t worker):
        self.memory, self.channel = SharedMemory(geometry), channel
        self.memory.attach(geometry, file, parent_bell)
        self.memory.signals.own_bell = channel.bell_handle
        self.batches, self.ring = self.memory.batches, Ring(self.memory, worker)

    cdef bint next_run(self, Run* run) except -1:
        cdef Ring ring = self.ring
        cdef Py_ssize_t env_id
        if ring.popped == ring.published:
            if not self.memory.signals.await_work(ring.worker, ring.popped):
                return False
            ring.published = load(&ring.words.posted.value)
        run[0] = ring.runs[ring.head]
        ring.pop()
        if run.request.has_payload:
            for env_id in range(run.first, run.first + run.count):
                if self.memory.request_box(env_id)[0] != IN_MESSAGE:
                    self.batches.request_payloads[env_id] = contents(self.memory.request_box(env_id))
                elif (message := self.channel.receive()) is not None:
                    self.batches.request_payloads[env_id] = bytes(message)
                else:
                    return False
        return True

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        cdef bytes payload = None
        if self.batches.statuses[env_id] & Status.HAS_PAYLOAD:
            payload, self.batches.reply_payloads[env_id] = self.batches.reply_payloads[env_id], None
        cdef bint fits = payload is None or fill(self.memory.reply_box(env_id), self.memory.reply_room, payload)
        self.ring.answered += 1
        publish(&self.ring.words.answered, self.ring.answered)
        self.unannounced += 1 if fits else self.batches.num_envs  # enough to wake the parent, who must empty the pipe
        if run.request.report_each or not fits or env_id + 1 == run.first + run.count:
            self.memory.signals.announce(self.unannounced)
            self.unannounced = 0
        if not fits:
            self.channel.send_now(payload, len(payload))
        if run.request.report_each or payload is not None:
            self.lap_start = now()
        return not load(&self.memory.signals.common.closing)
