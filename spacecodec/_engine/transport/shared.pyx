"""The shared-memory transport: the parent's side, then the worker's.

Requests and replies pass through mailboxes. One that does not fit leaves IN_PIPE there and goes as a message.
"""

cimport cython
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset
from posix.unistd cimport close

from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._os.platform cimport load, now, prefetch, publish, store
from spacecodec._wire.stream cimport Reader, Writer, reader
from spacecodec._engine.transport.board cimport IN_PIPE, Board, Desk, Mailbox, bell_bit, reply_box, request_box, stamp
from spacecodec._engine.transport.channel cimport Channel
from spacecodec._engine.transport.frames cimport Frames
from spacecodec._engine.protocol.protocol cimport Request
from spacecodec._engine.parent.slot cimport Slot
from spacecodec._engine.worker.stepper cimport Stepper
from spacecodec._engine.transport.transport cimport Transport

from spacecodec._os.platform import anonymous_file
from spacecodec._engine.transport.frames import wants_frames


cdef enum:
    SIZE_BYTES = 8
    RAGGED_BYTES = 1 << 20
    CALL_BYTES = 8 << 10  # room in a request, beyond the action
    INFO_BYTES = 48 << 10  # room in a reply, beyond the observation
    PREFETCHED_BOXES = 64
    PREFETCHED_BYTES = 512

cdef double PIPE_POLL = 0.001


@cython.final
cdef class Queue:
    """One side's place in a worker's ring of environment ids, which has room for each of its environments."""

    cdef Desk* desk
    cdef uint32_t* ids
    cdef Py_ssize_t length
    cdef Py_ssize_t head
    cdef Py_ssize_t tail
    cdef uint32_t pushed
    cdef uint32_t popped
    cdef uint32_t published
    cdef Py_ssize_t worker
    cdef Py_ssize_t in_pipe  # replies that were announced as IN_PIPE and have not come

    def __init__(self, Board board, Py_ssize_t worker):
        share = board.shares[worker]
        self.worker, self.desk = worker, board.desks + worker
        self.ids, self.length = board.queues + <Py_ssize_t>share.start, len(share)

    cdef inline void push(self, uint32_t env_id) noexcept:
        if self.ids[self.tail] != env_id:  # in lock step it is there already, and the worker's cache keeps it
            self.ids[self.tail] = env_id
        self.tail = self.tail + 1 if self.tail + 1 < self.length else 0
        self.pushed += 1

    cdef inline void fetch_ahead(self, uint32_t until, char* boxes, Board board, Py_ssize_t size) noexcept:
        """Ask for the mailboxes up to `until` all at once. Each is in another core's cache, a long wait if in turn."""
        cdef Py_ssize_t line, position = self.head
        for _ in range(min(<Py_ssize_t>(until - self.popped), PREFETCHED_BOXES)):
            for line in range((SIZE_BYTES + min(size, PREFETCHED_BYTES)) // 64 + 1):
                prefetch(boxes + self.ids[position] * (board.request_bytes + board.reply_bytes) + 64 * line)
            position = position + 1 if position + 1 < self.length else 0

    cdef inline uint32_t pop(self) noexcept:
        cdef uint32_t env_id = self.ids[self.head]
        self.head = self.head + 1 if self.head + 1 < self.length else 0
        self.popped += 1
        return env_id


cdef inline bint fill(Mailbox* box, Py_ssize_t room, Writer message) noexcept:
    if message.size > room - SIZE_BYTES:
        box.size = IN_PIPE
        return False
    box.size = message.size
    memcpy(<char*>box + SIZE_BYTES, message.data, message.size)
    return True


cdef inline Reader contents(Mailbox* box) noexcept:
    return reader(<char*>box + SIZE_BYTES, box.size)


cdef object room_for(Tree tree, bint with_arrays, bint as_given):
    """Mailbox bytes for a value. One that goes `as_given` may have eight bytes an element, and has tags."""
    room = 0
    for leaf in tree.leaves:
        if not (<LeafNode>leaf).is_array:
            room += RAGGED_BYTES if leaf.packed_size < 0 else leaf.packed_size
        elif as_given:
            room += leaf.packed_size // leaf.dtype.itemsize * 8 + 3 + 8 * len(leaf.shape)
        elif with_arrays:
            room += leaf.packed_size
    return room


@cython.final
cdef class SharedTransport(Transport):
    cdef readonly Board board
    cdef readonly int fd
    cdef readonly Py_ssize_t nbytes
    cdef list queues
    cdef list unpublished
    cdef Py_ssize_t reply_size  # of the last one, as a guess at the next
    cdef Py_ssize_t in_pipe

    def __cinit__(self):
        self.fd = -1

    def __init__(self, workers, Tree observations, Tree actions):
        Transport.__init__(self, workers)
        if wants_frames(observations):
            self.frames = Frames(observations, len(self.slots))
        self.board = Board(
            workers.shares,
            CALL_BYTES + room_for(actions, True, True),
            INFO_BYTES + room_for(observations, self.frames is None, False),
        )
        self.nbytes = self.board.nbytes + (0 if self.frames is None else self.frames.nbytes)
        self.fd = anonymous_file(self.nbytes)
        self.board.attach(self.fd, self.nbytes)
        if self.frames is not None:
            self.frames.attach(self.board.region, self.board.nbytes, self.fd)
        self.queues = [Queue(self.board, worker) for worker in range(len(workers.shares))]
        self.unpublished = []

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)

    def forget(self, Py_ssize_t worker):
        Transport.forget(self, worker)
        self.in_pipe -= (<Queue>self.queues[worker]).in_pipe
        self.queues[worker] = Queue(self.board, worker)
        memset(self.board.desks + worker, 0, sizeof(Desk))

    cdef int post(self, Slot slot) except -1:
        cdef Queue queue = <Queue>self.queues[slot.worker]
        if not fill(request_box(self.board, slot.id), self.board.request_bytes, slot.request):
            self.outbox.append((slot.worker, slot.request.to_bytes()))
        if queue.pushed == queue.published:
            self.unpublished.append(queue)
        queue.push(slot.id)
        return 0

    cdef int flush(self) except -1:
        cdef Queue queue
        cdef uint32_t sleepers = 0
        cdef double moment = now()
        self.board.adapt_spin(moment)
        for queue in self.unpublished:
            queue.published = queue.pushed
            stamp(&queue.desk.posted, moment)
            store(&queue.desk.posted.value, queue.published)
            if load(&queue.desk.asleep):
                sleepers |= bell_bit(queue.worker)
        self.unpublished.clear()
        if sleepers:
            self.board.ring(sleepers)
        return Transport.flush(self)

    cdef int collect(self, list arrived, Py_ssize_t wanted, double timeout) except -1:
        # Read before the desks are: each reply that they do not show yet will then raise it, so we never oversleep.
        cdef uint32_t finished = load(&self.board.hub.finished.value)
        wanted -= self.scan(arrived)
        if self.in_pipe or self.is_sending:
            self.pump(min(timeout, PIPE_POLL) if wanted > 0 else 0, 1)
            self.scan(arrived)  # a message must not overtake its IN_PIPE, or that would be taken for a later reply's
            for worker, _ in self.inbox:
                (<Queue>self.queues[worker]).in_pipe -= 1
                self.in_pipe -= 1
            self.deliver(arrived)
        elif wanted > 0:
            self.board.await_replies(finished + wanted, timeout)
            self.scan(arrived)
        self.board.collected_at = now()
        return 0

    cdef Py_ssize_t scan(self, list arrived) except -1:
        cdef Py_ssize_t before = len(arrived)
        cdef Queue queue
        cdef Slot slot
        cdef Mailbox* box
        cdef uint32_t answered
        for queue in self.queues:
            answered = queue.popped if queue.popped == queue.published else load(&queue.desk.answered)
            queue.fetch_ahead(answered, <char*>reply_box(self.board, 0), self.board, self.reply_size)
            while queue.popped != answered:
                slot = <Slot>self.slots[queue.pop()]
                box = reply_box(self.board, slot.id)
                if box.size == IN_PIPE:
                    queue.in_pipe += 1
                    self.in_pipe += 1
                else:
                    slot.reply.assign(contents(box).at, box.size)
                    arrived.append(slot)
                    self.reply_size = box.size
        return len(arrived) - before


def serve(Stepper stepper, Channel channel, Board board, Py_ssize_t worker):
    """A worker's loop over shared memory, until the parent dismisses it."""
    cdef Queue queue = Queue(board, worker)
    cdef uint32_t env_id, posted, unannounced = 0
    cdef Reader request
    cdef bint eager, fits
    cdef bytes piped
    if stepper.observations is not None and wants_frames(stepper.observations):
        stepper.frames = Frames(stepper.observations, board.num_envs)
        stepper.frames.attach(board.region, board.nbytes)
    while board.await_work(worker, queue.popped):
        posted = load(&queue.desk.posted.value)
        queue.fetch_ahead(posted, <char*>request_box(board, 0), board, 0)
        while queue.popped != posted and not load(&board.hub.closing):
            env_id = queue.pop()
            if request_box(board, env_id).size != IN_PIPE:
                request = contents(request_box(board, env_id))
            elif (piped := channel.receive()) is not None:
                request = reader(piped, len(piped))
            else:
                return
            eager = (<const Request*>request.at).eager
            stepper.handle(env_id, request)
            fits = fill(reply_box(board, env_id), board.reply_bytes, stepper.reply)
            publish(&queue.desk.answered, queue.popped)
            unannounced += 1 if fits else board.num_envs  # enough to wake the parent, who must empty the pipe
            if eager or not fits or queue.popped == posted:
                board.announce(unannounced)
                unannounced = 0
            if not fits:
                channel.send_record(env_id, stepper.reply)
