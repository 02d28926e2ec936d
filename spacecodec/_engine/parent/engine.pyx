"""The engine under every front end: it starts steps, resets and calls in any environments, and gathers the results.

It also enforces their order. No front end keeps that state, so an interruption cannot put the two out of step.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetInterrupt
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from spacecodec._codec.node cimport Tree
from spacecodec._engine.parent.actions cimport write_actions
from spacecodec._engine.parent.dispatcher cimport AWAITED, UNANSWERED, Dispatcher, Event, Mark, RequestTable, State
from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.parent.rows cimport Rows, new_rows, reading_errors
from spacecodec._engine.protocol.batches cimport Batches, EnvIds, ids_of, row_span
from spacecodec._engine.protocol.requests cimport Op, Status
from spacecodec._os.platform cimport now
from spacecodec._wire.values cimport Writer, writer

import multiprocessing
from threading import get_ident

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from spacecodec._engine.parent.rows import Rejection
from spacecodec._engine.parent.supervisor import Supervisor
from spacecodec._os.system import at_fork
from spacecodec._wire.pickling import UnportableError

cnp.import_array()

cdef dict NAMES = {Op.STEP: "step", Op.RESET: "reset", Op.CALL: "call"}  # in Gymnasium's words
cdef tuple BATCHES = (list, np.ndarray)
cdef Py_ssize_t forks = 0  # how many forks lie between the first process and this one


def _count_fork():
    global forks
    forks += 1


at_fork(after_in_child=_count_fork)


cdef class Guard:
    """Admits one thread at a time, from `enter` to `leave` or to the end of `with guard.enter(caller)`.

    That thread may enter again. A `with` costs a step a few percent, so the busiest callers use `leave`.
    """

    cpdef Guard enter(self, str caller):
        cdef size_t thread = PyThread_get_thread_ident()
        with cython.critical_section(self):
            if self.depth and self.thread != thread:
                raise in_use(caller, "another thread's call")
            self.thread, self.depth = thread, self.depth + 1
        return self

    cdef void leave(self) noexcept:
        with cython.critical_section(self):
            self.depth -= 1

    def __enter__(self):
        pass

    def __exit__(self, error_type, error, traceback, /):
        self.leave()


@cython.final
cdef class Engine(Guard):
    """`collector.steps` and `collector.resets` make Rows into results. `caller` is the public method, for messages.

    Where environments are shards, ids are the caller's, which number the rows. Only resets and calls go by shard.

    No method is re-entrant, so not even a signal handler can use the engine meanwhile. A front end also enters the
    guard, to keep other threads out between two methods. Only `close` may come during one, and the memory is released
    when both have returned. `pending_ids` and `step_seconds` need no guard, as they only read. Without the GIL, an
    attribute cannot be read while another thread replaces it: so what such callers use is under a critical section.
    """

    cdef readonly object backend
    cdef readonly object collector
    cdef readonly bytearray row_kinds  # for each row, the RowKind of the last that the caller was given
    cdef readonly cnp.ndarray row_counts  # and how many it has been asked for, but for those that it refused to make
    cdef object serializer
    cdef object names
    cdef object supervisor
    cdef dict losses
    cdef Tree actions
    cdef EnvIds everyone
    cdef Writer scratch
    cdef RequestTable table

    # None once released.
    cdef Dispatcher dispatcher
    cdef LastResults results
    cdef Batches batches

    cdef str caller  # the method that is running, which entered at `caller_depth`, or None
    cdef int caller_depth
    cdef readonly bint closed
    cdef bint is_closing
    cdef object closing
    cdef Py_ssize_t forks
    cdef object __weakref__

    def __init__(self, backend, closing, setup, collector, options):
        transport = backend.connect(setup)
        self.backend, self.collector, self.actions, self.forks = backend, collector, setup.actions, forks
        self.supervisor = Supervisor(backend, options.max_restarts, options.step_timeout)
        self.closing, self.losses, self.batches = closing, self.supervisor.losses, transport.batches
        # A restart needs a last observation that no worker was writing and the caller cannot have changed.
        self.results = LastResults(transport, setup, options.copy or options.max_restarts)
        self.dispatcher = Dispatcher(transport, self.results, self.supervisor, options.max_concurrency)
        self.table, self.row_kinds = self.dispatcher.table, bytearray(self.batches.num_rows)
        self.row_counts = np.zeros(self.batches.num_rows, np.uint32)
        self.names, backend.names.shards = backend.names, setup.shards
        self.everyone, self.serializer = self.table.everyone, backend.serializer
        self.scratch = writer(self.serializer.in_one_process)

    def start_steps(self, actions, EnvIds env_ids, str caller, bint only_check=False):
        """`env_ids` is None for a lock step. With `only_check` it raises what it would, but starts nothing."""
        cdef EnvIds ids
        with self.enter_method(caller):
            ids = self.everyone if env_ids is None else self.batches.owners_of(env_ids)
            self.dispatcher.transport.note_turn(False)
            self.admit(ids, Op.STEP)
            if ids.count:
                action_format = write_actions(self.actions, actions, ids, self.batches, self.scratch)
                if not only_check:
                    self.ask(ids, Op.STEP, env_ids is None, action_format)
            elif isinstance(actions, BATCHES) and len(actions):
                raise ValueError(f"got {len(actions)} actions for no environments")

    def finish_lock_step(self, timeout, str caller):
        """What the collector makes of a step in every environment."""
        with self.enter_method(caller):
            self.expect(Op.STEP)
            if self.table.awaited(Op.STEP) != self.everyone.count:
                self.supervisor.refuse_lost(self.losses)
                message = f"`{caller}` needs a step in every environment. Use `recv` after `send`."
                raise NoAsyncCallError(message, "step")
            self.wait(Op.STEP, 0, None, timeout)
            if failures := self.accept(self.everyone):
                raise self.failure(failures, self.serializer.unpack_error(failures, self.names), self.everyone)
            return self.make_result(Op.STEP, self.everyone, self.everyone, True)

    def finish_steps(self, count, EnvIds chosen, timeout, str caller):
        """The collector's result and the ids, of the `chosen` steps, or the first `count` to finish, or all pending."""
        cdef EnvIds ids
        with self.enter_method(caller):
            chosen = self.batches.owners_of(chosen)
            ids = self.accept_first(count, timeout) if chosen is None else self.accept_chosen(chosen, timeout)
            return self.make_result(Op.STEP, ids, ids, False), self.batches.rows_of(ids).to_array()

    def owners_of(self, EnvIds rows, str caller):
        """The environments that have just these rows, in their order."""
        with self.enter_method(caller):
            return self.batches.owners_of(rows)

    def start_resets(self, dict keywords, str caller, bint as_steps=False):
        """`keywords` maps each environment's id to the arguments of its `reset`. `as_steps` is for `finish_steps`.

        For a shard, `only_rows` among them is a mask of those that it is to reset.
        """
        cdef EnvIds ids = ids_of(keywords)
        with self.enter_method(caller):
            payloads = [self.serializer.pack(arguments) for arguments in keywords.values()]
            masks = {env_id: own["only_rows"] for env_id, own in keywords.items() if "only_rows" in own}
            is_full_reset = not (as_steps or masks) and ids.count == self.everyone.count
            self.admit(ids, Op.STEP if as_steps else Op.RESET, is_full_reset)
            self.supervisor.note_seeds(keywords)
            self.dispatcher.settle(ids)
            for env_id, mask in masks.items():
                rows = row_span(self.batches, env_id, env_id + 1)
                self.row_counts[rows.start:rows.stop] -= ~mask  # as `ask` counts them all
            self.ask(ids, Op.RESET, not as_steps, 0, payloads)

    def finish_resets(self, timeout, str caller):
        """What the collector makes of all environments, of which those that were reset have infos."""
        with self.enter_method(caller):
            self.expect(Op.RESET)
            self.wait(Op.RESET, 0, None, timeout)
            ids = self.table.pick(self.everyone, AWAITED, Op.RESET)
            if failures := self.accept(ids):
                raise self.failure(failures, self.serializer.unpack_error(failures, self.names))
            return self.make_result(Op.RESET, self.everyone, ids, True)

    def start_calls(self, function, arguments, EnvIds env_ids, str caller, bint in_lock_step=True):
        """Run `function(env, *arguments[i])` for the `i`th of `env_ids`, or of all.

        Outside lock step, the other environments can be used meanwhile. `wait_for_any` then says which are done.
        """
        cdef EnvIds ids = self.everyone if env_ids is None else env_ids
        with self.enter_method(caller):
            payloads = [self.serializer.pack((function, own), for_call=True) for own in arguments]
            self.admit(ids, Op.CALL)
            if self.supervisor.attributes is not None:
                self.supervisor.attributes.note_start(function, arguments, ids)
            self.ask(ids, Op.CALL, in_lock_step, 0, payloads)

    def finish_calls(self, timeout, str caller, EnvIds ids=None):
        """The results, in the order of the `ids` that were called, or else by id."""
        cdef Py_ssize_t env_id
        with self.enter_method(caller):
            if not (ids and self.table.pick(ids, 1 << State.ANSWERED, Op.LONE_CALL)):
                self.expect(Op.CALL)
                self.wait(Op.CALL, 0, None, timeout)
            ids = ids or self.table.pick(self.everyone, AWAITED, Op.CALL)
            self.dispatcher.settle(ids)
            replies, failures, results = {}, {}, []
            for env_id in ids:
                outcome = failures if self.batches.statuses[env_id] & Status.FAILED else replies
                outcome[env_id], self.batches.request_payloads[env_id] = self.batches.pop_reply(env_id), None
            if self.supervisor.attributes is not None:
                self.supervisor.attributes.note_successes(replies)
            if failures:
                raise self.failure(failures, self.serializer.unpack_error(failures, self.names))
            for env_id, reply in replies.items():
                try:
                    results.append(self.serializer.unpack(reply))
                except UnportableError as error:
                    raise self.failure([env_id], self.names.unreadable([env_id], error))
            return tuple(results)

    def call(self, function, arguments, EnvIds env_ids, str caller):
        with self.enter(caller):
            self.start_calls(function, arguments, env_ids, caller)
            return self.finish_calls(None, caller, env_ids) if env_ids.count else ()

    def poll(self, timeout, str caller, Py_ssize_t spare=0):
        """Wait until at most `spare` requests are unanswered, and return False if that takes over `timeout` seconds."""
        with self.enter_method(caller):
            return all([self.wait_up_to(op, spare, None, timeout) for op in NAMES if self.table.awaited(op)])

    def make_alarm(self):
        """A function by which another thread can end `wait_for_any`."""
        with self.enter_method("make_alarm"):
            return self.dispatcher.transport.make_alarm()

    def wait_for_any(self, str caller):
        """The environments whose requests of any kind are done. It may give up before there is one."""
        with self.enter_method(caller):
            self.dispatcher.wait_once(not self.table.with_marks(Mark.KEPT))
            return [*self.table.pick(self.everyone, 1 << State.ANSWERED), *self.table.with_marks(Mark.KEPT)]

    def awaited_ids(self):
        """The environments that have a result to come, of any kind."""
        with cython.critical_section(self.table):
            ids = {*self.table.pick(self.everyone, AWAITED), *self.table.with_marks(Mark.KEPT)}
        return set() if self.closed else ids

    def time_out(self, timeout, str caller, EnvIds chosen=None):
        """The error for a wait, for the `chosen` environments or for any, that has run out of time."""
        self.table.fire(self.everyone, Event.GIVE_UP if timeout is None or timeout > 0 else Event.POLL)
        late = [] if self.closed else self.table.pick(chosen or self.everyone, UNANSWERED)
        return multiprocessing.TimeoutError(
            f"The call to `{caller}` has timed out after {timeout} second(s). "
            f"{self.names.some(late).capitalize()} have not answered. Wait again, or call `reset()` or `close()`."
        )

    cpdef give_up(self):
        """Note that the caller was interrupted, and may not come back for what is pending."""
        self.table.fire(self.everyone, Event.GIVE_UP)

    def discard_outlasted(self, EnvIds ids not None, str caller):
        """Stop awaiting what a wait that did not finish has left behind in those environments."""
        with self.enter_method(caller):
            self.dispatcher.settle(self.table.pick(ids, AWAITED, Op.STEP, Mark.OUTLASTED))
            self.table.fire(ids, Event.DROP)

    def observations(self):
        """A copy of every environment's last observation."""
        with self.enter_method("observations"):
            return self.results.batch(self.everyone, False)

    def step_seconds(self):
        with cython.critical_section(self):
            batches = self.batches
        self.require_open("step_seconds")
        seconds = np.frombuffer((<char*>batches.step_seconds)[:self.everyone.count * sizeof(double)])
        return seconds.repeat(1 if batches.row_starts is None else np.diff(batches.row_starts))

    def pending_ids(self):
        """The environments whose steps `finish_steps` has yet to give."""
        with cython.critical_section(self):
            batches = self.batches
        self.require_open("pending_ids")
        with cython.critical_section(self.table):
            ids, kept = self.table.pick(self.everyone, AWAITED, Op.STEP), self.table.with_marks(Mark.KEPT)
        return ascending(batches, ids, kept)

    def ready_ids(self):
        """Those of them for which it would not wait, be it to give a result or to raise."""
        with self.enter_method("ready_ids"):
            ready, unreplaceable = self.table.with_marks(Mark.KEPT), self.dispatcher.poll_once()
            if unreplaceable:
                late = self.table.pick(self.everyone, UNANSWERED, Op.STEP)
                ready = [*ready, *[each for each in late if self.dispatcher.workers[<Py_ssize_t>each] in unreplaceable]]
            return ascending(self.batches, self.table.pick(self.everyone, 1 << State.ANSWERED, Op.STEP), ready)

    def failed_ids(self):
        """The environments whose error the latest call raised."""
        return set(self.table.with_marks(Mark.RAISED))

    def pending(self):
        """The name of what is pending and not given up, or None."""
        with cython.critical_section(self.table):
            for op, name in () if self.closed else NAMES.items():
                if self.table.awaited(op) and not self.table.with_marks(Mark.OUTLASTED | Mark.GIVEN_UP, op):
                    return name
        return None

    def close(self, timeout=None, terminate=False):
        """Without a timeout, a worker has only a moment to finish what the caller has given up on.

        To close during another call is to give that up.
        """
        if self.forks != forks or self.dispatcher is None:
            return
        if terminate or timeout is not None:
            self.closing.limit(0 if terminate else timeout)
        with cython.critical_section(self):
            was_closed, is_in_use = self.closed, self.depth > 0
            self.closed, self.is_closing = True, self.is_closing or not was_closed
        if was_closed:
            return self.closing.join()
        try:
            self.dispatcher.closed, self.closing.thread = True, get_ident()
            with cython.critical_section(self.table):
                has_given_up = timeout is None and (is_in_use or self.table.with_marks(Mark.GIVEN_UP))
            self.closing.run(self.dispatcher.busy_workers() if has_given_up else set())
        finally:
            self.is_closing = False
            self.release_if_unused()

    def close_unattended(self, close=None):
        """Where no caller is there to say how long it may take. `close` is a front end's own, which comes first."""
        if self.dispatcher is not None and self.forks == forks:
            self.closing.limit()
            try:
                if close is not None and not self.closed:
                    close()
            finally:
                self.close()

    def finalize(self, close=None):
        """For a `__del__`, which must be compiled, since Python swallows a Ctrl-C that strikes in one."""
        try:
            self.close_unattended(close)
        except KeyboardInterrupt:
            PyErr_SetInterrupt()

    def __del__(self):
        self.finalize()

    cdef int require_open(self, str caller) except -1:
        if self.closed:
            raise ClosedEnvironmentError(f"Trying to use `{caller}` after a call to `close()`.")
        if self.forks != forks:
            raise RuntimeError("a vector environment works only in the process that made it, and not in a fork of it")
        return 0

    cdef Engine enter_method(self, str caller):
        with cython.critical_section(self):
            self.require_open(caller)
            if self.caller is not None:
                raise in_use(caller, f"`{self.caller}`")
            self.enter(caller)
            self.caller, self.caller_depth = caller, self.depth
        if self.table.marked:
            self.table.fire(self.everyone, Event.FORGET_FAILURE)
        return self

    def __exit__(self, error_type, error, traceback, /):
        cdef bint is_interrupted = error is not None and not isinstance(error, Exception)
        cdef str caller = None
        if is_interrupted:
            self.give_up()
        with cython.critical_section(self):
            if self.depth == self.caller_depth:
                caller, self.caller = self.caller, None
            self.leave()
        if self.closed and caller is not None:
            self.release_if_unused()
            if not is_interrupted:
                raise ClosedEnvironmentError(f"the vector environment was closed during `{caller}`") from error

    cdef int release_if_unused(self) except -1:
        with cython.critical_section(self):
            if self.is_closing or self.caller is not None or self.dispatcher is None:
                return 0
            self.dispatcher = self.results = self.batches = None
        self.closing.release()
        return 0

    cdef int admit(self, EnvIds ids, Op op, bint is_full_reset=False) except -1:
        """Raise unless a request may start in `ids` now. A reset may replace what has outlasted a wait."""
        cdef Py_ssize_t env_id
        if self.losses:
            self.supervisor.refuse_lost({self.dispatcher.workers[<Py_ssize_t>each] for each in ids})
            self.dispatcher.settle(self.table.pick(self.everyone, 1 << State.WITHDRAWN, op))
        if self.table.awaited(Op.CALL):
            if not self.table.with_marks(Mark.OUTLASTED, Op.CALL):
                raise self.already_pending(Op.CALL, "")
            self.dispatcher.settle(self.table.pick(self.everyone, AWAITED, Op.CALL))
        if self.table.awaited(Op.RESET) and not (op == Op.RESET and self.table.with_marks(Mark.OUTLASTED, Op.RESET)):
            raise self.already_pending(Op.RESET, "")
        if self.table.awaited(Op.STEP) and not (op == Op.RESET and self.table.with_marks(Mark.OUTLASTED, Op.STEP)):
            for env_id in self.table.pick(ids, AWAITED, Op.STEP) or ():
                if self.dispatcher.requests[env_id].in_lock_step or not is_full_reset:
                    doing = "resetting" if self.dispatcher.requests[env_id].op == Op.RESET else "stepping"
                    raise self.already_pending(Op.STEP, f" {self.names.noun.capitalize()} {env_id} is still {doing}.")
        return 0

    cdef object already_pending(self, Op op, str detail):
        message = f"Calling `{self.caller}` while waiting for a pending call to `{NAMES[op]}` to complete.{detail}"
        return AlreadyPendingCallError(message, NAMES[op])

    cdef int ask(self, EnvIds ids, Op op, bint in_lock_step, int action_format, list payloads=None) except -1:
        for env_id, payload in () if payloads is None else zip(ids, payloads, strict=True):
            self.batches.request_payloads[env_id] = payload
        if self.table.marked and op != Op.CALL:
            self.table.fire(ids, Event.DROP)
        cdef uint32_t* counts = <uint32_t*>self.row_counts.data
        cdef Py_ssize_t i
        for span in ids.spans[:0 if op == Op.CALL else ids.length]:
            span = row_span(self.batches, span.start, span.stop)
            for i in range((span.stop - span.start) & ~7):  # a multiple of 8, for the compiler to vectorise
                counts[span.start + i] += 1
            for i in range(span.stop - (span.stop - span.start & 7), span.stop):
                counts[i] += 1
        try:
            self.dispatcher.ask(ids, op, in_lock_step, action_format)
        except BaseException:  # where the environments are in this process, to ask is to wait
            self.give_up()
            raise
        return PyErr_CheckSignals()  # here, where an interruption is noted, rather than in the caller's code

    cdef int expect(self, Op op) except -1:
        """Raise unless there is something to wait for. Resets and calls are given whole, or not at all."""
        if not self.table.awaited(op) or op != Op.STEP and self.table.counts[<int>op][<int>State.WITHDRAWN]:
            self.supervisor.refuse_lost(self.losses)
            name = NAMES[op]
            raise NoAsyncCallError(f"Calling `{self.caller}` without any prior call to `{name}_async`.", name)
        return 0

    cdef int wait(self, Op op, Py_ssize_t spare, EnvIds chosen, object timeout) except -1:
        if not self.wait_up_to(op, spare, chosen, timeout):
            raise self.time_out(timeout, self.caller, chosen)
        return 0

    cdef bint wait_up_to(self, Op op, Py_ssize_t spare, EnvIds chosen, object timeout) except -1:
        try:
            is_done = self.dispatcher.wait(op, spare, chosen, timeout)
        except BaseException:
            self.give_up()
            raise
        if is_done and self.table.marked:
            self.table.fire(self.everyone, Event.RESUME)
        return is_done

    cdef dict accept(self, EnvIds ids):
        """Make the replies of `ids` their last results. Returns the failures by id, or None."""
        cdef Py_ssize_t env_id
        self.dispatcher.settle(ids)
        cdef dict failures = self.results.accept(ids, self.dispatcher.requests)
        for env_id in failures or ():
            if failures[env_id] is not None and not self.batches.statuses[env_id] & Status.ROW_LOST:
                rows = row_span(self.batches, env_id, env_id + 1)
                self.row_counts[rows.start:rows.stop] -= 1
        return failures

    cdef EnvIds accept_first(self, object count, object timeout):
        cdef EnvIds kept = self.table.with_marks(Mark.KEPT), ids
        if count is not None and self.batches.row_starts is not None:
            count = self.wait_for_rows(count, kept, timeout)
        cdef Py_ssize_t pending = self.table.awaited(Op.STEP) + kept.count, wanted = pending if count is None else count
        if wanted > pending:
            raise NoAsyncCallError(f"`{self.caller}` was asked for {wanted} steps, but {pending} are pending.", "step")
        self.wait(Op.STEP, pending - wanted, None, timeout)
        ids = self.dispatcher.answered_steps.head(wanted - kept.count)
        self.accept_all_or_one_failure(ids)
        if count is None:
            return ids_of(sorted({*kept, *ids}))
        return ids_of([*kept.head(wanted), *ids]) if kept.count else ids

    cdef Py_ssize_t wait_for_rows(self, Py_ssize_t wanted, EnvIds kept, object timeout) except -1:
        """How many shards, of the `kept` ones and then as they finish, it takes to have that many rows."""
        cdef Py_ssize_t count = 0, awaited = self.table.awaited(Op.STEP)
        cdef double start = now()
        pending = self.batches.rows_of(ids_of([*kept, *self.table.pick(self.everyone, AWAITED, Op.STEP)])).count
        if wanted > pending:
            raise NoAsyncCallError(f"`{self.caller}` was asked for {wanted} steps, but {pending} are pending.", "step")
        while self.batches.rows_of(ids_of([*kept, *self.dispatcher.answered_steps][:count])).count < wanted:
            count, left = count + 1, None if timeout is None else timeout - (now() - start)
            if not self.wait_up_to(Op.STEP, awaited + kept.count - count, None, left):
                raise self.time_out(timeout, self.caller)
        return count

    cdef EnvIds accept_chosen(self, EnvIds ids, object timeout):
        cdef EnvIds awaited = self.table.pick(ids, AWAITED, Op.STEP)
        if awaited.count < ids.count and (idle := set(ids).difference(awaited, self.table.with_marks(Mark.KEPT))):
            self.supervisor.refuse_lost({self.dispatcher.workers[<Py_ssize_t>each] for each in idle})
            message = f"`{self.caller}` was asked for {self.names.some(sorted(idle))}, which have nothing pending."
            raise NoAsyncCallError(message, "step")
        self.wait(Op.STEP, 0, awaited, timeout)
        self.accept_all_or_one_failure(awaited)
        return ids

    cdef int accept_all_or_one_failure(self, EnvIds ids) except -1:
        """If one has failed, raise that and leave the others pending."""
        cdef Py_ssize_t env_id
        for span in ids.spans[:ids.length]:
            for env_id in range(span.start, span.stop):
                if self.batches.statuses[env_id] & Status.FAILED:
                    failures = self.accept(ids_of([env_id]))
                    raise self.failure(failures, self.serializer.unpack_error(failures, self.names))
        self.accept(ids)
        return 0

    cdef object make_result(self, Op op, EnvIds ids, EnvIds fresh, bint is_whole):
        """The collector's result for the rows `ids`, of which the `fresh` ones have just been accepted."""
        cdef Rows rows = new_rows(self.results, ids, fresh, is_whole)
        if self.table.marked:
            self.table.fire(fresh, Event.DROP)
        try:
            result = self.collector.steps(rows) if op == Op.STEP else self.collector.resets(rows)
        except Rejection as rejection:
            culprits, error = rejection.args
        except UnportableError:
            reasons = reading_errors(self.results, fresh) or reading_errors(self.results, ids)
            culprits, error = list(reasons), self.names.unreadable(list(reasons), next(iter(reasons.values())))
        else:
            self.note_given(ids)
            self.dispatcher.transport.note_turn(True)
            return result
        raise self.failure(culprits, error, ids if op == Op.STEP else ())

    cdef int note_given(self, EnvIds ids) except -1:
        """A partial reset shows the others' last rows again, or for the first time."""
        for span in ids.spans[:ids.length]:
            span = row_span(self.batches, span.start, span.stop)
            memcpy(<char*>self.row_kinds + span.start, self.results.row_kinds + span.start, span.stop - span.start)
        return 0

    cdef object failure(self, object failed_ids, object error, object stepped=()):
        """`error`, once the table knows of it. Those of `stepped` that have not failed keep their results."""
        self.table.fire(ids_of([env_id for env_id in stepped if env_id not in failed_ids]), Event.KEEP)
        self.table.fire(ids_of(failed_ids), Event.FAIL)
        self.give_up()
        return error


cdef object in_use(str caller, str other):
    return RuntimeError(
        f"`{caller}` was called during {other}: a vector environment is for one thread at a time, "
        "and cannot be used from inside one of its own calls"
    )


cdef object ascending(Batches batches, EnvIds ids, object others):
    """One array with the rows of both. `ids` are in order already."""
    return batches.rows_of(ids_of(sorted({*ids, *others})) if others else ids).to_array()
