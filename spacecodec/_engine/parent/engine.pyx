"""The engine under every front end: it starts steps, resets and calls in any environments, and gathers the results.

It also enforces their order. No front end keeps that state, so an interruption cannot put the two out of step.
"""

cimport cython

from spacecodec._codec.node cimport Tree
from spacecodec._wire.stream cimport put
from spacecodec._engine.parent.actions cimport pack_actions
from spacecodec._engine.parent.dispatcher cimport Dispatcher
from spacecodec._engine.protocol.protocol cimport Op, Reply
from spacecodec._engine.parent.results cimport Observations, batched_infos, outcomes, separate_infos
from spacecodec._engine.parent.slot cimport Slot, reply_of
from spacecodec._engine.transport.transport cimport Transport

import multiprocessing
import os

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from spacecodec._wire.pickling import UnportableError, dumps, loads
from spacecodec._engine.protocol.failure import rebuild, unreadable
from spacecodec._engine.parent.supervisor import Supervisor
from spacecodec._engine.parent.workers import GRACE

cdef tuple NAMES = ("default", "step", "reset", "call")  # by Op, in Gymnasium's words
cdef unsigned long forks = 0  # how many forks lie between the first process and this one


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


@cython.final
cdef class Engine:
    """`caller` is always the name of the public method at work, for error messages."""

    cdef Dispatcher dispatcher  # None once closed
    cdef readonly object workers
    cdef object supervisor
    cdef dict losses
    cdef list slots
    cdef Tree actions
    cdef bint batch_infos
    cdef bint is_local
    cdef bint is_waiting
    cdef list survivors  # steps that succeeded in a lock step that failed: `recv` can have them, but nothing must
    cdef list called
    cdef unsigned long forks
    cdef object __weakref__

    def __init__(self, workers, setup, *, copy=True, max_concurrency=None, max_restarts=0, step_timeout=None):
        cdef Transport transport = workers.connect(setup)
        self.workers, self.supervisor = workers, Supervisor(workers, setup, max_restarts, step_timeout)
        # A restart needs a last observation that no worker was writing and the caller cannot have changed.
        in_place = not copy and not max_restarts
        observations = Observations(setup.observations, transport.frames, len(transport.slots), in_place)
        self.dispatcher = Dispatcher(transport, observations, self.supervisor, max_concurrency)
        self.losses, self.slots, self.survivors = self.supervisor.losses, transport.slots, []
        self.actions, self.batch_infos, self.is_local = setup.actions, setup.batch_infos, setup.is_local
        self.forks = forks

    def start_steps(self, actions, env_ids, str caller):
        """`env_ids` is None for a lock step."""
        cdef Slot slot
        cdef list slots = self.admit(env_ids, Op.STEP, caller)
        for slot in slots:
            slot.begin_request(Op.STEP)
        if slots:
            pack_actions(self.actions, actions, slots)
        elif isinstance(actions, (list, np.ndarray)) and len(actions):
            raise ValueError(f"got {len(actions)} actions for no environments")
        self.begin(slots, Op.STEP, env_ids is None)

    def finish_lock_step(self, timeout, str caller):
        """Observations, rewards, terminations, truncations and infos, for all environments."""
        cdef Dispatcher dispatcher = self.expect(Op.STEP, caller)
        if dispatcher.awaited[<int>Op.STEP] != len(self.slots):
            self.supervisor.refuse_lost(self.losses)
            raise NoAsyncCallError(f"`{caller}` needs a step in every environment. Use `recv` after `send`.", "step")
        self.wait(Op.STEP, 0, timeout, caller)
        dispatcher.settle(self.slots)
        failures = accept(self.slots)
        if failures:
            self.survivors = [slot for slot in self.slots if slot.id not in failures]
            raise self.failure(rebuild(failures))
        return self.gather(self.slots, True)

    def finish_steps(self, count, timeout, str caller):
        """The same and their ids, for the first `count` environments to finish, or all that are stepping."""
        cdef Dispatcher dispatcher = self.live(caller)
        cdef Py_ssize_t stepping = dispatcher.awaited[<int>Op.STEP] + len(self.survivors)
        cdef Py_ssize_t wanted = stepping if count is None else count
        cdef Slot slot
        if wanted > stepping:
            raise NoAsyncCallError(f"`{caller}` was asked for {wanted} steps, but {stepping} are pending.", "step")
        self.wait(Op.STEP, stepping - wanted, timeout, caller)
        cdef list kept = self.survivors[:wanted], fresh = dispatcher.finished_steps[:wanted - len(kept)]
        for slot in fresh:
            if reply_of(slot).failed:
                dispatcher.settle([slot])
                raise self.failure(rebuild(accept([slot])))
        dispatcher.settle(fresh)
        accept(fresh)
        del self.survivors[:wanted]
        slots = kept + fresh if count is not None else sorted(kept + fresh, key=_id)
        return (*self.gather(slots, False), np.array([slot.id for slot in slots], np.int64))

    def start_resets(self, dict keywords, str caller):
        """`keywords` maps the id of each environment to reset to the arguments of its `reset`."""
        cdef list payloads = [dumps(arguments, self.is_local) for arguments in keywords.values()]
        cdef list slots = self.admit(keywords, Op.RESET, caller)
        self.dispatcher.settle(slots)
        self.supervisor.note_seeds(keywords)
        self.begin(write_requests(slots, Op.RESET, payloads), Op.RESET, True)

    def finish_resets(self, timeout, str caller):
        """The observations of all environments, and the infos of those that were reset."""
        cdef Dispatcher dispatcher = self.expect(Op.RESET, caller)
        self.wait(Op.RESET, 0, timeout, caller)
        cdef list slots = [slot for slot in self.slots if (<Slot>slot).awaited == Op.RESET]
        dispatcher.settle(slots)
        failures = accept(slots)
        if failures:
            raise self.failure(rebuild(failures))
        try:
            infos = batched_infos(slots, len(self.slots), True) if self.batch_infos else separate_infos(slots)
            return dispatcher.observations.batch(self.slots, True), infos
        except UnportableError as error:
            raise self.failure(unreadable(self.culprits(slots) or self.culprits(self.slots), error)) from error

    def start_calls(self, function, arguments, env_ids, str caller):
        """Run `function(env, *arguments[i])` for the `i`th of `env_ids`."""
        cdef list payloads = [dumps((function, own), self.is_local) for own in arguments]
        self.called = self.admit(env_ids, Op.CALL, caller)
        self.begin(write_requests(self.called, Op.CALL, payloads), Op.CALL, True)

    def finish_calls(self, timeout, str caller):
        cdef Dispatcher dispatcher = self.expect(Op.CALL, caller)
        cdef Slot slot
        self.wait(Op.CALL, 0, timeout, caller)
        dispatcher.settle(self.called)
        failures = {slot.id: payload_of(slot) for slot in self.called if reply_of(slot).failed}
        if failures:
            raise self.failure(rebuild(failures))
        results = []
        for slot in self.called:
            try:
                results.append(loads(payload_of(slot)))
            except UnportableError as error:
                raise self.failure(unreadable([slot.id], error)) from error
        return tuple(results)

    def call(self, function, arguments, env_ids, str caller):
        try:
            self.start_calls(function, arguments, env_ids, caller)
            return self.finish_calls(None, caller) if self.called else ()
        except KeyboardInterrupt:
            self.give_up()
            raise

    def observations(self):
        """A copy of every environment's last observation."""
        return self.live("observations").observations.batch(self.slots, False)

    def pending(self):
        """The name of what is pending and not given up, or None."""
        for op in (Op.STEP, Op.RESET, Op.CALL):
            if self.dispatcher is not None and self.dispatcher.awaited[<int>op] and not self.is_forsaken(op):
                return NAMES[op]
        return None

    def give_up(self):
        """Note that the caller was interrupted, and may not come back for what is pending."""
        cdef Slot slot
        for slot in self.slots:
            slot.forsaken = True

    def close(self, timeout=None, terminate=False):
        """A worker is waited for if the caller still wants what it is doing, and else has only a moment to finish."""
        cdef Dispatcher dispatcher = self.dispatcher
        if dispatcher is None or self.forks != forks:
            return
        stuck = dispatcher.busy_workers() if self.is_waiting or self.pending() is None else set()
        self.dispatcher, dispatcher.closed = None, True
        self.workers.close(0 if terminate else timeout, stuck)

    def __del__(self):
        self.close(GRACE)

    cdef bint is_forsaken(self, Op op) except -1:
        """Whether a request of this kind has been awaited ever since the caller met an exception."""
        return any([(<Slot>slot).forsaken and (<Slot>slot).awaited == op for slot in self.slots])

    cdef object failure(self, object error):
        self.give_up()
        return error

    cdef inline Dispatcher live(self, str caller):
        if self.dispatcher is None:
            raise ClosedEnvironmentError(f"Trying to use `{caller}` after a call to `close()`.")
        if self.is_waiting:
            raise RuntimeError(f"`{caller}` was called during a wait: a vector environment is for one thread at a time")
        if self.forks != forks:
            raise RuntimeError("a vector environment works only in the process that made it, and not in a fork of it")
        return self.dispatcher

    cdef list admit(self, object env_ids, Op op, str caller):
        """The slots of `env_ids`, if `op` may start in them now."""
        cdef Dispatcher dispatcher = self.live(caller)
        cdef list slots = self.slots if env_ids is None else [self.slots[env_id] for env_id in env_ids]
        cdef Slot slot
        if self.losses:
            self.supervisor.refuse_lost({slot.worker for slot in slots})
        if dispatcher.awaited[<int>Op.CALL]:
            if not self.is_forsaken(Op.CALL):
                raise already_pending(caller, Op.CALL, "")
            dispatcher.settle(self.called)
        if dispatcher.awaited[<int>Op.RESET] and not (op == Op.RESET and self.is_forsaken(Op.RESET)):
            raise already_pending(caller, Op.RESET, "")
        if dispatcher.awaited[<int>Op.STEP] and not (op == Op.RESET and self.is_forsaken(Op.STEP)):
            for slot in slots:
                if slot.awaited == Op.STEP:
                    raise already_pending(caller, Op.STEP, f" Environment {slot.id} is still stepping.")
        return slots

    cdef int begin(self, list slots, Op op, bint in_lock_step) except -1:
        if self.survivors and op != Op.CALL:
            moving_on = set(slots)
            self.survivors = [slot for slot in self.survivors if slot not in moving_on]
        return self.dispatcher.begin(slots, op, in_lock_step)

    cdef Dispatcher expect(self, Op op, str caller):
        cdef Dispatcher dispatcher = self.live(caller)
        if not dispatcher.awaited[<int>op] or (self.losses and op != Op.STEP and self.is_forsaken(op)):
            self.supervisor.refuse_lost(self.losses)
            raise NoAsyncCallError(f"Calling `{caller}` without any prior call to `{NAMES[op]}_async`.", NAMES[op])
        return dispatcher

    cdef int wait(self, Op op, Py_ssize_t spare, object timeout, str caller) except -1:
        cdef Dispatcher dispatcher = self.dispatcher  # held, in case another thread closes us
        self.is_waiting = True
        try:
            if not dispatcher.wait(op, spare, timeout):
                raise multiprocessing.TimeoutError(f"The call to `{caller}` has timed out after {timeout} second(s).")
        except BaseException as error:
            self.give_up()
            if self.dispatcher is None and isinstance(error, (ValueError, OSError)):  # from a closed descriptor
                raise ClosedEnvironmentError(f"the vector environment was closed during `{caller}`") from error
            raise
        finally:
            self.is_waiting = False
        return 0

    cdef tuple gather(self, list slots, bint is_whole):
        try:
            infos = batched_infos(slots, len(slots), False) if self.batch_infos else separate_infos(slots)
            observations = self.dispatcher.observations.batch(slots, is_whole)
        except UnportableError as error:
            culprits = self.culprits(slots)
            self.survivors[:0] = [slot for slot in slots if slot.id not in culprits]
            raise self.failure(unreadable(culprits, error)) from error
        rewards, terminations, truncations = outcomes(slots)
        return observations, rewards, terminations, truncations, infos

    cdef list culprits(self, list slots):
        """The ids of the environments whose last reply cannot be read."""
        cdef Slot slot
        env_ids = []
        for slot in slots:
            try:
                if slot.last.size:
                    self.dispatcher.observations.single(slot)
                    separate_infos([slot])
            except UnportableError:
                env_ids.append(slot.id)
        return env_ids


def _id(Slot slot):
    return slot.id


cdef object already_pending(str caller, Op op, str detail):
    message = f"Calling `{caller}` while waiting for a pending call to `{NAMES[op]}` to complete.{detail}"
    return AlreadyPendingCallError(message, NAMES[op])


cdef list write_requests(list slots, Op op, list payloads):
    cdef Slot slot
    cdef bytes payload
    for slot, payload in zip(slots, payloads, strict=True):
        slot.begin_request(op)
        put(slot.request, <const char*>payload, len(payload))
    return slots


cdef bytes payload_of(Slot slot):
    return slot.reply.data[sizeof(Reply):slot.reply.size]


cdef dict accept(list slots):
    """Make each good reply its environment's last. Returns the failures by id, or None."""
    cdef Slot slot
    cdef dict failures = None
    for slot in slots:
        if reply_of(slot).failed:
            failures = failures or {}
            failures[slot.id] = payload_of(slot)
        else:
            slot.accept_reply()
    return failures
