"""The transport for pipes and for Ray.

Each side has batches of its own. A message to a worker has the formats that are new to it, and then runs, each with
its actions. A message back has runs, each with its results. Either way, a column's rows for a run are one block.
"""

cimport cython
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from spacecodec._engine.protocol.batches cimport (
    Batches, EnvIds, Field, RowFormat, RowFormats, Span, column_at, row_span,
)
from spacecodec._engine.protocol.requests cimport BLANK_BUFFER, FINAL_BUFFER, RING, Op, Run, Status
from spacecodec._engine.transport.channels cimport Channel
from spacecodec._engine.transport.interface cimport MessageQueues, Transport, WorkerEnd
from spacecodec._os.platform cimport Part, map_private, now, wall_time
from spacecodec._wire.values cimport Reader, Writer, get_block, get_bytes, get_rest, put, put_int, reader

from spacecodec._os.platform import has_hung_up


cdef enum:
    # A larger block is sent from where it lies. A larger row goes in a message of its own, while it is in the cache,
    # for the parent to take in during the next environment's step.
    LARGE_BYTES = 32 << 10

cdef double LOOK_INTERVAL = 0.05  # how often a worker in the middle of a run looks whether it has been asked to close

cdef struct Insert:
    Py_ssize_t position  # among the bytes that were copied
    Part block


@cython.final
cdef class RowCopier:
    """Copies between the batches and a message. One order of parts serves for writing it and for reading it."""

    cdef Batches batches
    cdef list observation_columns
    cdef list outcome_columns
    cdef Writer out  # None while reading
    cdef Writer inserts  # None unless the message is for `send`
    cdef Reader source
    cdef object message  # owns `source`

    def __init__(self, Batches batches, Writer out):
        self.batches, self.out = batches, out
        self.observation_columns = batches.geometry.observation_columns
        self.outcome_columns = batches.geometry.outcome_columns

    cdef int open(self, object message) except -1:
        self.message = memoryview(message)
        self.source = reader(<const char*>PyMemoryView_GET_BUFFER(self.message).buf, len(self.message))
        return 0

    cdef inline bint has_more(self) except -1:
        if self.source.at == self.source.end:
            self.message = None
        return self.source.at != self.source.end

    cdef inline int block(self, void* data, Py_ssize_t size) except -1:
        cdef Insert insert
        if self.inserts is not None and size > LARGE_BYTES:
            insert = Insert(self.out.size, Part(data, size))
            return put(self.inserts, &insert, sizeof(Insert))
        if self.out is not None:
            return put(self.out, data, size)
        memcpy(data, get_bytes(&self.source, size), size)
        return 0

    cdef int send(self, Channel channel) except -1:
        cdef Writer parts = Writer()
        cdef Part[2] pair
        cdef Insert insert = Insert(self.out.size, Part(NULL, 0))
        cdef Py_ssize_t start = 0
        put(self.inserts, &insert, sizeof(Insert))
        for insert in (<Insert*>self.inserts.data)[:self.inserts.size // sizeof(Insert)]:
            pair[0], pair[1] = Part(self.out.data + start, insert.position - start), insert.block
            put(parts, pair, sizeof(pair))
            start = insert.position
        channel.send_parts(<const Part*>parts.data, parts.size // sizeof(Part))
        self.inserts.clear()
        return self.out.clear()

    cdef int payload(self, list payloads, Py_ssize_t env_id) except -1:
        cdef Reader block
        if self.out is not None:
            put_int(self.out, len(<bytes>payloads[env_id]))
            return put(self.out, <const char*>payloads[env_id], len(<bytes>payloads[env_id]))
        get_block(&self.source, &block)
        payloads[env_id] = get_rest(&block)
        return 0

    cdef int columns(self, char* memory, list columns, Py_ssize_t first, Py_ssize_t count) except -1:
        cdef Py_ssize_t offset, size
        for offset, size in columns:
            self.block(memory + offset + first * size, count * size)
        return 0

    cdef int observations(self, Py_ssize_t buffer, Span rows) except -1:
        cdef Py_ssize_t first = buffer * self.batches.num_rows + rows.start
        return self.columns(self.batches.observations.data, self.observation_columns, first, rows.stop - rows.start)

    cdef int fields(self, RowFormat format, Span rows) except -1:
        cdef Field field
        for field in format.fields[:format.count]:
            self.block(column_at(format, field.offset) + rows.start * field.size, (rows.stop - rows.start) * field.size)
        return 0

    cdef int templates(self, RowFormats formats, int64_t start) except -1:
        cdef int64_t[2] span = [start, formats.used]
        self.block(span, sizeof(span))
        return self.block(formats.templates + span[0], span[1] - span[0])

    cdef int request(self, Run* run) except -1:
        cdef Py_ssize_t env_id
        self.block(run, sizeof(Run))
        if run.request.action_format:
            rows = row_span(self.batches, run.first, run.first + run.count)
            self.fields(self.batches.action_formats.get(run.request.action_format), rows)
        if run.request.has_payload:
            for env_id in range(run.first, run.first + run.count):
                self.payload(self.batches.request_payloads, env_id)
        return 0

    cdef int reply(self, Run* run) except -1:
        cdef Batches batches = self.batches
        cdef Py_ssize_t env_id
        self.block(run, sizeof(Run))
        self.block(batches.statuses + run.first, run.count)
        if run.request.report_each:
            self.block(batches.finish_times + run.first, run.count * sizeof(double))
        if run.request.op == Op.STEP:
            self.block(batches.step_seconds + run.first, run.count * sizeof(double))
        if run.request.op != Op.CALL:
            rows = row_span(batches, run.first, run.first + run.count)
            self.observations(run.request.buffer, rows)
            self.columns(batches.outcomes.data, self.outcome_columns, rows.start, rows.stop - rows.start)
            self.block(batches.row_kinds + rows.start, rows.stop - rows.start)
            if run.request.info_format:
                self.fields(batches.info_formats.get(run.request.info_format), Span(run.first, run.first + run.count))
        for env_id in range(run.first, run.first + run.count):
            if batches.statuses[env_id] & Status.HAS_PAYLOAD:
                self.payload(batches.reply_payloads, env_id)
            if batches.statuses[env_id] & Status.HAS_FINAL:
                self.observations(FINAL_BUFFER, row_span(batches, env_id, env_id + 1))
        return 0


cdef Batches batches_of_worker(object geometry, object env_ids):
    """Of the observations, which are most of the memory, only the rows of `env_ids` may be used."""
    size, each = max(geometry.ends), geometry.shards or geometry.env_ranges
    num_rows, own = sum(map(len, each)), each[env_ids.start:env_ids.stop] if geometry.shards else [env_ids]
    parts = [
        (offset + (buffer * num_rows + own[0].start) * row, sum(map(len, own)) * row)
        for offset, row in geometry.observation_columns for buffer in range(BLANK_BUFFER + 1)
    ]
    return Batches(geometry, map_private(size, [*parts, (geometry.ends[0], size - geometry.ends[0])]))


@cython.final
cdef class MessageTransport(Transport):
    """With `one_reply`, a worker can send only one message for each that it gets, as an actor can."""

    cdef RowCopier outgoing
    cdef RowCopier incoming
    cdef Py_ssize_t receiver  # of the outgoing message
    cdef bint one_reply
    cdef dict templates_sent  # by worker, how many bytes it has of the templates of actions and of infos

    def __init__(self, MessageQueues messages, geometry, bint one_reply):
        self.messages, self.one_reply, self.templates_sent, self.copies_rows = messages, one_reply, {}, True
        if geometry.buffers > RING:  # large batches can be lent here, for which they must lie in a file
            self.keep_in_process(geometry)
        else:
            self.batches = Batches(geometry, map_private(max(geometry.ends)))
        self.outgoing, self.incoming = RowCopier(self.batches, Writer()), RowCopier(self.batches, None)

    def forget(self, Py_ssize_t worker):
        self.messages.forget(worker)
        self.templates_sent.pop(worker, None)

    def make_alarm(self):
        return self.messages.make_alarm()

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        cdef Run part = run[0]
        cdef bint is_alone = self.one_reply and run.request.report_each
        if is_alone:
            part.count = 1
        while part.first < run.first + run.count:
            if worker != self.receiver or is_alone:
                self.end_message()
            if self.outgoing.out.size == 0:
                self.start_message(worker)
            self.outgoing.request(&part)
            part.first += part.count
        return self.end_message() if is_alone else 0

    cdef int start_message(self, Py_ssize_t worker) except -1:
        actions, infos = self.templates_sent.get(worker, (0, 0))
        self.outgoing.templates(self.batches.action_formats, actions)
        self.outgoing.templates(self.batches.info_formats, infos)
        self.templates_sent[worker] = self.batches.action_formats.used, self.batches.info_formats.used
        self.receiver = worker
        return 0

    cdef int end_message(self) except -1:
        if self.outgoing.out.size:
            self.messages.outbox.append((self.receiver, self.outgoing.out.to_bytes()))
            self.outgoing.out.clear()
        return 0

    cdef int flush(self) except -1:
        self.end_message()
        if self.messages.outbox:
            self.messages.exchange(-1, 0)
        return 0

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        cdef Run run
        inbox = self.messages.inbox
        self.messages.exchange(0 if inbox else timeout, wanted)
        while inbox:
            self.incoming.open(inbox.popleft()[1])
            while self.incoming.has_more():
                self.incoming.reply(&run)
                answered.append(run.first, run.first + run.count)
        return 0


@cython.final
cdef class MessageEnd(WorkerEnd):
    """Without a channel, it is given each message by `open`, and `pop_replies` has the answer to it."""

    cdef Channel channel
    cdef RowCopier incoming
    cdef RowCopier outgoing
    cdef bint has_large_rows
    cdef double next_look
    cdef Py_ssize_t unreported  # the first environment of the run that is in no reply yet

    def __init__(self, geometry, Channel channel, env_ids):
        self.batches, self.channel = batches_of_worker(geometry, env_ids), channel
        self.incoming, self.outgoing = RowCopier(self.batches, None), RowCopier(self.batches, Writer())
        self.outgoing.inserts = None if channel is None else Writer()
        self.has_large_rows = sum([size for _, size in geometry.observation_columns]) > LARGE_BYTES

    def open(self, message):
        self.incoming.open(message)
        self.incoming.templates(self.batches.action_formats, 0)
        self.incoming.templates(self.batches.info_formats, 0)

    def pop_replies(self):
        message = self.outgoing.out.to_bytes()
        self.outgoing.out.clear()
        return message

    cdef bint next_run(self, Run* run) except -1:
        if not self.incoming.has_more():
            if self.channel is None or (message := self.channel.receive()) is None:
                return False
            self.open(message)
        self.incoming.request(run)
        self.unreported, self.lap_start = run.first, now()
        return True

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        # A failure goes at once, lest the next environment take the worker down and hide it.
        cdef bint is_urgent = run.request.report_each or self.batches.statuses[env_id] & Status.FAILED
        is_urgent |= self.has_large_rows and run.request.op != Op.CALL
        cdef Run done = Run(run.request, self.unreported, env_id + 1 - self.unreported)
        if run.request.report_each:
            self.batches.finish_times[env_id] = wall_time()  # the only clock that workers on other machines share
        if is_urgent or env_id + 1 == run.first + run.count:
            self.outgoing.reply(&done)
            self.batches.reply_payloads[done.first:env_id + 1] = [None] * done.count
            self.unreported = env_id + 1
            if self.channel is not None and (is_urgent or not self.incoming.has_more()):
                self.outgoing.send(self.channel)
                if not self.channel.is_open:
                    return False
        self.lap_start = now()
        if self.channel is not None and self.lap_start > self.next_look:  # on macOS even if a send has just succeeded
            self.next_look = self.lap_start + LOOK_INTERVAL
            return not has_hung_up(self.channel.socket)
        return True
