"""The engine under every front end: it starts steps, resets and calls in any environments, and gathers the results.

It also enforces their order. No front end keeps that state, so an interruption cannot put the two out of step.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from spacecodec._codec.node cimport Tree
from spacecodec._engine.parent.dispatcher cimport AWAITED, UNANSWERED, Dispatcher, RequestTable, State
from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.parent.rows cimport Rows, new_rows, reading_errors
from spacecodec._engine.protocol.batches cimport Batches, EnvIds, ids_of, write_actions
from spacecodec._engine.protocol.requests cimport OP_COUNT, Op, Status, kind_of
from spacecodec._wire.values cimport Writer, writer

import multiprocessing
import sys
from threading import get_ident

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from spacecodec._engine.parent.closing import Closing
from spacecodec._engine.parent.rows import Rejection
from spacecodec._engine.parent.supervisor import Supervisor
from spacecodec._engine.protocol.serializers import unreadable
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


@cython.final
cdef class Engine:
    """`collector.steps` and `collector.resets` make Rows into results. `caller` is the public method, for messages.

    Every entry runs inside `with self.guard(caller)`, which admits one caller at a time. `close` alone may come
    between, from a thread or a signal handler, so nothing is let go of until the last user has left. `pending_ids`
    and `step_seconds` need no guard, as they only read. Without the GIL, an attribute cannot be read while another
    thread replaces it: so what such callers use is changed in place, or under a critical section.
    """

    cdef readonly object backend
    cdef public object collector
    cdef object serializer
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

    cdef str caller  # None unless one is inside
    cdef object holder  # the thread that is between the halves of a call, in `holds` calls
    cdef int holds
    cdef int users  # that one, and `close`
    cdef readonly bint closed
    cdef object closing
    cdef Py_ssize_t forks

    cdef bint gave_up  # the latest wait ended in Ctrl-C, an error or a timeout above zero
    cdef set outlasted  # the environments whose requests have outlasted a wait
    cdef Py_ssize_t[<int>OP_COUNT] asked  # how many of a kind were awaited after the last was asked for
    cdef EnvIds called
    cdef readonly object failed_ids  # the environments whose failure the latest entry raised, or None
    cdef readonly list survivors  # steps that succeeded in a lock step that failed: `recv` can have them, but need not
    cdef object __weakref__

    def __init__(self, backend, setup, collector, copy=True, max_concurrency=None, max_restarts=0, step_timeout=None):
        transport = backend.connect(setup)
        self.backend, self.collector, self.actions, self.forks = backend, collector, setup.actions, forks
        self.supervisor, self.closing = Supervisor(backend, max_restarts, step_timeout), Closing(backend)
        # A restart needs a last observation that no worker was writing and the caller cannot have changed.
        self.results = LastResults(transport, setup, copy or max_restarts)
        self.dispatcher = Dispatcher(transport, self.results, self.supervisor, max_concurrency)
        self.table, self.batches, self.losses = self.dispatcher.table, transport.batches, self.supervisor.losses
        self.everyone, self.survivors, self.outlasted = ids_of(range(self.table.size)), [], set()
        self.serializer, self.scratch = backend.serializer, writer(not backend.has_workers)

    def start_steps(self, actions, EnvIds env_ids, str caller):
        """`env_ids` is None for a lock step."""
        cdef EnvIds ids = self.everyone if env_ids is None else env_ids
        with self.guard(caller):
            self.admit(ids, Op.STEP)
            if ids.count:
                action_format = write_actions(self.actions, actions, ids, self.batches, self.scratch)
                self.ask(ids, Op.STEP, env_ids is None, action_format)
            elif isinstance(actions, BATCHES) and len(actions):
                raise ValueError(f"got {len(actions)} actions for no environments")

    def finish_lock_step(self, timeout, str caller):
        """What the collector makes of a step in every environment."""
        with self.guard(caller):
            self.expect(Op.STEP)
            if self.table.awaited(Op.STEP) != self.everyone.count:
                self.supervisor.refuse_lost(self.losses)
                message = f"`{caller}` needs a step in every environment. Use `recv` after `send`."
                raise NoAsyncCallError(message, "step")
            self.wait(Op.STEP, 0, None, timeout)
            if failures := self.accept(self.everyone):
                self.survivors[:] = [env_id for env_id in self.everyone if env_id not in failures]
                raise self.failure(failures, self.serializer.unpack_error(failures))
            return self.collect(Op.STEP, self.everyone, self.everyone, True)

    def finish_steps(self, count, timeout, str caller):
        """The same and their ids, for the first `count` environments to finish, or all that are stepping."""
        cdef Py_ssize_t stepping, wanted
        cdef EnvIds ids
        with self.guard(caller):
            stepping = self.table.awaited(Op.STEP) + len(self.survivors)
            wanted = stepping if count is None else count
            if wanted > stepping:
                raise NoAsyncCallError(f"`{caller}` was asked for {wanted} steps, but {stepping} are pending.", "step")
            self.wait(Op.STEP, stepping - wanted, None, timeout)
            ids = self.dispatcher.answered_steps.head(wanted - len(self.survivors))
            self.accept_all_or_one_failure(ids)
            if self.survivors or count is None:
                chosen, self.survivors[:] = self.survivors[:wanted] + list(ids), self.survivors[wanted:]
                ids = ids_of(sorted(chosen) if count is None else chosen)
            return self.collect(Op.STEP, ids, ids, False), ids.to_array()

    def finish_chosen_steps(self, EnvIds ids not None, timeout, str caller):
        """The same for exactly these environments, in this order."""
        cdef EnvIds awaited
        with self.guard(caller):
            awaited = self.table.pick(ids, AWAITED, Op.STEP)
            if awaited.count < ids.count and (idle := set(ids).difference(awaited, self.survivors)):
                self.supervisor.refuse_lost({self.dispatcher.workers[<Py_ssize_t>each] for each in idle})
                message = f"`{caller}` was asked for environments {sorted(idle)}, which have nothing pending."
                raise NoAsyncCallError(message, "step")
            self.wait(Op.STEP, 0, awaited, timeout)
            self.accept_all_or_one_failure(awaited)
            self.drop_survivors(ids)
            return self.collect(Op.STEP, ids, ids, False), ids.to_array()

    def start_resets_as_steps(self, dict keywords, str caller):
        """Like `start_resets`, but these are finished as steps are, and beside them."""
        cdef EnvIds ids = ids_of(keywords)
        with self.guard(caller):
            payloads = [self.serializer.pack(arguments) for arguments in keywords.values()]
            self.admit(ids, Op.STEP)
            if ids.count:
                self.supervisor.note_seeds(keywords)
                self.ask_with(ids, Op.RESET_AS_STEP, payloads)

    def start_resets(self, dict keywords, str caller):
        """`keywords` maps the id of each environment to reset to the arguments of its `reset`."""
        cdef EnvIds ids = ids_of(keywords)
        with self.guard(caller):
            payloads = [self.serializer.pack(arguments) for arguments in keywords.values()]
            if isinstance(sys.exc_info()[1], KeyboardInterrupt):  # it struck between two halves, in the caller's code
                self.give_up()
            self.admit(ids, Op.RESET)
            self.supervisor.note_seeds(keywords)
            self.dispatcher.settle(ids)
            self.ask_with(ids, Op.RESET, payloads)

    def finish_resets(self, timeout, str caller):
        """What the collector makes of all environments, of which those that were reset have infos."""
        with self.guard(caller):
            self.expect(Op.RESET)
            self.wait(Op.RESET, 0, None, timeout)
            ids = self.table.pick(self.everyone, AWAITED, Op.RESET)
            if failures := self.accept(ids):
                raise self.failure(failures, self.serializer.unpack_error(failures))
            return self.collect(Op.RESET, self.everyone, ids, True)

    def start_calls(self, function, arguments, EnvIds env_ids, str caller):
        """Run `function(env, *arguments[i])` for the `i`th of `env_ids`, or of all."""
        cdef EnvIds ids = self.everyone if env_ids is None else env_ids
        with self.guard(caller):
            payloads = [self.serializer.pack((function, own), for_call=True) for own in arguments]
            self.admit(ids, Op.CALL)
            self.called = ids
            self.ask_with(ids, Op.CALL, payloads)

    def finish_calls(self, timeout, str caller):
        cdef Py_ssize_t env_id
        with self.guard(caller):
            self.expect(Op.CALL)
            self.wait(Op.CALL, 0, None, timeout)
            self.dispatcher.settle(self.called)
            replies, failures, results = {}, {}, []
            for env_id in self.called:
                has_payload = self.batches.statuses[env_id] & Status.HAS_PAYLOAD
                has_failed = self.batches.statuses[env_id] & Status.FAILED
                (failures if has_failed else replies)[env_id] = self.batches.reply_payloads[env_id] if has_payload else None
                self.batches.request_payloads[env_id] = self.batches.reply_payloads[env_id] = None
            if failures:
                raise self.failure(failures, self.serializer.unpack_error(failures))
            for env_id, reply in replies.items():
                try:
                    results.append(self.serializer.unpack(reply))
                except UnportableError as error:
                    raise self.failure([env_id], unreadable([env_id], error)) from error
            return tuple(results)

    def hold(self, str caller):
        """Keep other threads out between the two halves of a call, until `let_go`."""
        thread = get_ident()
        with cython.critical_section(self):
            if self.holds and self.holder != thread:
                raise in_use(caller, "another thread's call")
            self.holder, self.holds = thread, self.holds + 1

    def let_go(self):
        with cython.critical_section(self):
            self.holds -= 1

    def call(self, function, arguments, EnvIds env_ids, str caller):
        self.hold(caller)
        try:
            self.start_calls(function, arguments, env_ids, caller)
            return self.finish_calls(None, caller) if env_ids.count else ()
        except KeyboardInterrupt:
            self.give_up()
            raise
        finally:
            self.let_go()

    def poll(self, timeout, str caller):
        """Wait until all that is pending has been answered, and return False if that takes over `timeout` seconds."""
        with self.guard(caller):
            return all([self.wait_up_to(kind, 0, None, timeout) for kind in NAMES if self.table.awaited(kind)])

    def time_out(self, timeout, str caller, EnvIds chosen=None):
        """The error for a wait, for the `chosen` environments or for any, that has run out of time."""
        self.note_unfinished_wait(timeout is None or timeout > 0)
        late = [] if self.closed else list(self.table.pick(chosen or self.everyone, UNANSWERED))
        return multiprocessing.TimeoutError(
            f"The call to `{caller}` has timed out after {timeout} second(s). Environments {late} have not answered. "
            "Wait again, or call `reset()` or `close()`."
        )

    def observations(self):
        """A copy of every environment's last observation."""
        with self.guard("observations"):
            return self.results.batch(self.everyone, False)

    def step_seconds(self):
        with cython.critical_section(self):
            batches = self.batches
        self.require_open("step_seconds")
        return np.frombuffer((<char*>batches.step_seconds)[:self.everyone.count * sizeof(double)]).copy()

    def pending_ids(self):
        """The environments whose steps `finish_steps` has yet to give."""
        self.require_open("pending_ids")
        with cython.critical_section(self.table):
            ids = self.table.pick(self.everyone, AWAITED, Op.STEP)
        return ascending(ids, self.survivors)

    def ready_ids(self):
        """Those of them for which it would not wait, be it to give a result or to raise."""
        with self.guard("ready_ids"):
            doomed = self.dispatcher.look()
            late = self.table.pick(self.everyone, UNANSWERED, Op.STEP) if doomed else ()
            lost = [env_id for env_id in late if self.dispatcher.workers[<Py_ssize_t>env_id] in doomed]
            return ascending(self.table.pick(self.everyone, 1 << State.ANSWERED, Op.STEP), self.survivors + lost)

    def pending(self):
        """The name of what is pending and not given up, or None."""
        for kind, name in () if self.closed else NAMES.items():
            if self.table.awaited(kind) and not (self.gave_up and self.has_outlasted(kind)):
                return name
        return None

    def give_up(self):
        """Note that the caller was interrupted, and may not come back for what is pending."""
        self.note_unfinished_wait(True)

    def close(self, timeout=None, terminate=False):
        """Without a timeout, a worker has only a moment to finish what the caller has given up on.

        To close during another call is to give that up.
        """
        if self.forks != forks or self.dispatcher is None:
            return
        closing = self.closing
        if terminate or timeout is not None:
            closing.limit(0 if terminate else timeout)
        with cython.critical_section(self):
            was_closed, self.closed = self.closed, True
            has_given_up = timeout is None and (self.gave_up or self.caller is not None or self.holds)
            self.users += not was_closed
        if was_closed:
            return closing.join()
        try:
            self.dispatcher.closed, closing.thread = True, get_ident()
            closing.run(self.dispatcher.busy_workers() if has_given_up else set())
        finally:
            self.leave()

    def limit_closing(self):
        """Note that no caller is there to say how long `close` may take."""
        if self.closing is not None:
            self.closing.limit()

    def close_unattended(self):
        self.limit_closing()
        self.close()

    def __del__(self):
        if not self.closed and self.forks == forks:  # else it may be so late that no module is left to close with
            self.close_unattended()

    cdef int require_open(self, str caller) except -1:
        if self.closed:
            raise ClosedEnvironmentError(f"Trying to use `{caller}` after a call to `close()`.")
        if self.forks != forks:
            raise RuntimeError("a vector environment works only in the process that made it, and not in a fork of it")
        return 0

    cdef Engine guard(self, str caller):
        with cython.critical_section(self):
            self.require_open(caller)
            if self.caller is not None:
                raise in_use(caller, f"`{self.caller}`")
            if self.holds and self.holder != get_ident():
                raise in_use(caller, "another thread's call")
            self.caller, self.users, self.failed_ids = caller, self.users + 1, None
        return self

    def __enter__(self):
        pass

    def __exit__(self, error_type, error, traceback):
        if error is not None and not isinstance(error, Exception):
            self.give_up()
        with cython.critical_section(self):
            caller, self.caller = self.caller, None
        self.leave()
        if self.closed and (error is None or isinstance(error, Exception)):
            raise ClosedEnvironmentError(f"the vector environment was closed during `{caller}`") from error

    cdef int leave(self) except -1:
        with cython.critical_section(self):
            self.users -= 1
            if not self.closed or self.users:
                return 0
            self.dispatcher = self.results = self.batches = None
        self.backend.release()
        return 0

    cdef object failure(self, object env_ids, object error):
        with cython.critical_section(self):
            self.failed_ids = set(env_ids)
        self.note_unfinished_wait(True)
        return error

    cdef int note_unfinished_wait(self, bint gave_up) except -1:
        self.gave_up = gave_up
        self.outlasted.update(range(self.everyone.count))
        return 0

    cdef bint has_outlasted(self, Op kind) except -1:
        """Whether a request of this kind is still awaited after a wait that did not finish."""
        return bool(self.outlasted) and not self.outlasted.isdisjoint(self.table.pick(self.everyone, AWAITED, kind))

    cdef int admit(self, EnvIds ids, Op kind) except -1:
        """Raise unless a request may start in `ids` now. A reset may replace what has outlasted a wait."""
        cdef bint is_full_reset = kind == Op.RESET and ids.count == self.everyone.count
        cdef Py_ssize_t env_id
        if self.losses:
            self.supervisor.refuse_lost({self.dispatcher.workers[<Py_ssize_t>each] for each in ids})
        if self.table.awaited(Op.CALL):
            if not self.has_outlasted(Op.CALL):
                raise self.already_pending(Op.CALL, "")
            self.dispatcher.settle(self.called)
        if self.table.awaited(Op.RESET) and not (kind == Op.RESET and self.has_outlasted(Op.RESET)):
            raise self.already_pending(Op.RESET, "")
        if self.table.awaited(Op.STEP) and not (kind == Op.RESET and self.has_outlasted(Op.STEP)):
            for env_id in self.table.pick(ids, AWAITED, Op.STEP) or ():
                if self.dispatcher.requests[env_id].in_lock_step or not is_full_reset:
                    doing = "resetting" if self.dispatcher.requests[env_id].op == Op.RESET_AS_STEP else "stepping"
                    raise self.already_pending(Op.STEP, f" Environment {env_id} is still {doing}.")
        return 0

    cdef object already_pending(self, Op kind, str detail):
        message = f"Calling `{self.caller}` while waiting for a pending call to `{NAMES[kind]}` to complete.{detail}"
        return AlreadyPendingCallError(message, NAMES[kind])

    cdef int ask_with(self, EnvIds ids, Op op, list payloads) except -1:
        for env_id, payload in zip(ids, payloads, strict=True):
            self.batches.request_payloads[env_id] = payload
        return self.ask(ids, op, op != Op.RESET_AS_STEP, 0)

    cdef int ask(self, EnvIds ids, Op op, bint in_lock_step, int action_format) except -1:
        cdef Op kind = kind_of(op)
        if kind != Op.CALL:
            self.drop_survivors(ids)
        if not (self.table.running() or self.table.awaited(Op.STEP) or self.table.awaited(Op.RESET)):
            self.gave_up = False  # nothing is left that an earlier wait was for
            self.outlasted.clear()
        elif self.outlasted:
            self.outlasted.difference_update(ids)
        self.asked[<int>kind] = self.table.awaited(kind) + ids.count
        try:
            self.dispatcher.ask(ids, op, in_lock_step, action_format)
        except BaseException:  # where the environments are in this process, to ask is to wait
            self.note_unfinished_wait(True)
            raise
        return PyErr_CheckSignals()  # here, where an interruption is noted, rather than in the caller's code

    cdef int drop_survivors(self, EnvIds ids) except -1:
        if self.survivors:
            dropped = set(ids)
            self.survivors[:] = [env_id for env_id in self.survivors if env_id not in dropped]
        return 0

    cdef int expect(self, Op kind) except -1:
        cdef Py_ssize_t awaited = self.table.awaited(kind)
        if awaited == 0 or kind != Op.STEP and awaited < self.asked[<int>kind]:
            self.supervisor.refuse_lost(self.losses)
            name = NAMES[kind]
            raise NoAsyncCallError(f"Calling `{self.caller}` without any prior call to `{name}_async`.", name)
        return 0

    cdef int wait(self, Op kind, Py_ssize_t spare, EnvIds chosen, object timeout) except -1:
        if not self.wait_up_to(kind, spare, chosen, timeout):
            raise self.time_out(timeout, self.caller, chosen)
        return 0

    cdef bint wait_up_to(self, Op kind, Py_ssize_t spare, EnvIds chosen, object timeout) except -1:
        try:
            is_done = self.dispatcher.wait(kind, spare, chosen, timeout)
        except BaseException:
            self.note_unfinished_wait(True)
            raise
        if is_done:
            self.gave_up = False
        return is_done

    cdef dict accept(self, EnvIds ids):
        self.dispatcher.settle(ids)
        return self.results.accept(ids, self.dispatcher.requests)

    cdef int accept_all_or_one_failure(self, EnvIds ids) except -1:
        """If one has failed, raise that and leave the others pending."""
        cdef Py_ssize_t env_id
        for span in ids.spans[:ids.length]:
            for env_id in range(span.start, span.stop):
                if self.batches.statuses[env_id] & Status.FAILED:
                    raise self.failure([env_id], self.serializer.unpack_error(self.accept(ids_of([env_id]))))
        self.accept(ids)
        return 0

    cdef object collect(self, Op kind, EnvIds ids, EnvIds fresh, bint is_whole):
        cdef Rows rows = new_rows(self.results, ids, fresh, is_whole)
        try:
            return self.collector.steps(rows) if kind == Op.STEP else self.collector.resets(rows)
        except Rejection as rejection:
            culprits, error = rejection.args
        except UnportableError:
            reasons = reading_errors(self.results, fresh) or reading_errors(self.results, ids)
            culprits = list(reasons)
            error = unreadable(culprits, reasons[culprits[0]])
            error.__cause__ = reasons[culprits[0]]
        if kind == Op.STEP:
            self.survivors[:0] = [env_id for env_id in ids if env_id not in culprits]
        raise self.failure(culprits, error)


cdef object in_use(str caller, str other):
    return RuntimeError(
        f"`{caller}` was called during {other}: a vector environment is for one thread at a time, "
        "and cannot be used from inside one of its own calls"
    )


cdef object ascending(EnvIds ids, list others):
    """One array of both. `ids` are in order already."""
    return (ids_of(sorted({*ids, *others})) if others else ids).to_array()
