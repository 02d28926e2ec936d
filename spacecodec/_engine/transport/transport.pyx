"""The transport for pipes and for Ray, which puts requests and replies in messages. Shared memory builds on it."""

from spacecodec._wire.stream cimport Reader, Writer, reader, take_block, take_count
from spacecodec._engine.transport.channel cimport Channel
from spacecodec._engine.protocol.protocol cimport Reply, put_record
from spacecodec._engine.parent.slot cimport Slot, request_of
from spacecodec._engine.worker.stepper cimport Stepper

from collections import deque


cdef enum:
    WORTH_A_MESSAGE = 32 << 10  # copying more bytes than this costs more than a system call


cdef class Transport:
    """An environment has at most one request with its worker, and a worker takes them in the order of posting."""

    def __init__(self, workers):
        self.slots = [
            Slot(env_id, worker, rank)
            for worker, share in enumerate(workers.shares) for rank, env_id in enumerate(share)
        ]
        self.exchange, self.outbox, self.inbox = workers.exchange, deque(), deque()
        self.message = Writer()

    def greet(self, Py_ssize_t worker, bytes message):
        """Send a new worker a message of its own, ahead of any request."""
        self.outbox.append((worker, message))
        Transport.flush(self)

    def forget(self, Py_ssize_t worker):
        """Drop all traffic with a worker that is gone."""
        for queue in (self.outbox, self.inbox):
            others = [entry for entry in queue if entry[0] != worker]
            queue.clear()
            queue.extend(others)

    cdef int post(self, Slot slot) except -1:
        """Queue the slot's request. Neighbours share a message, and so a reply, unless they are eager."""
        if slot.worker != self.message_worker:
            self.seal()
        self.message_worker = slot.worker
        put_record(self.message, slot.id, slot.request)
        return self.seal() if request_of(slot).eager else 0

    cdef int seal(self) except -1:
        if self.message.size:
            self.outbox.append((self.message_worker, self.message.to_bytes()))
            self.message.clear()
        return 0

    cdef int flush(self) except -1:
        """Start the posted requests on their way. This never blocks."""
        self.seal()
        return self.pump(-1, 0) if self.outbox else 0

    cdef int pump(self, double timeout, Py_ssize_t wanted) except -1:
        self.is_sending = True  # for all that we know, if Ctrl-C comes now
        self.is_sending = self.exchange(self.outbox, self.inbox, timeout, wanted)
        return 0

    cdef int collect(self, list arrived, Py_ssize_t wanted, double timeout) except -1:
        """Append each slot that has been answered to `arrived`. Waits at most `timeout` seconds for `wanted` ones."""
        self.pump(0 if self.inbox else timeout, wanted)
        return self.deliver(arrived)

    cdef int deliver(self, list arrived) except -1:
        cdef Reader records, reply
        cdef bytes message
        cdef Slot slot
        while self.inbox:
            _, message = self.inbox.popleft()
            records = reader(message, len(message))
            while records.at < records.end:
                slot = self.slots[take_count(&records)]
                take_block(&records, &reply)
                slot.reply.assign(reply.at, reply.end - reply.at)
                arrived.append(slot)
        return 0


def serve(Stepper stepper, Channel channel):
    """A worker's loop over a pipe, until the parent hangs up."""
    cdef bytes message
    cdef Reader records
    cdef Writer replies = Writer()
    cdef Py_ssize_t env_id
    while (message := channel.receive()) is not None:
        records = reader(message, len(message))
        while records.at < records.end:
            env_id = stepper.handle_record(&records)
            # A failure goes at once, lest the next environment take the worker down and hide it.
            if stepper.reply.size > WORTH_A_MESSAGE or (<Reply*>stepper.reply.data).failed:
                channel.send_record(env_id, stepper.reply)
            else:
                put_record(replies, env_id, stepper.reply)
        if replies.size:
            channel.send_now(replies)
            replies.clear()
