"""The methods that start and finish resets and steps: over an engine, and over another vector environment.

They are compiled for speed, and because Ctrl-C cannot strike in compiled code. Between `step_async` and `step_wait` the
engine would not learn of it, and would refuse the `reset` that comes next. In a `__del__` it would be lost.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from spacecodec._engine cimport EnvIds, Guard
from spacecodec._wire.arrays cimport new_array

import sys

import numpy as np

from spacecodec._engine import check_ids
from spacecodec.vector.base import arguments, calls
from spacecodec.vector.base.steps import Steps

cnp.import_array()

cdef cnp.dtype UINT8 = np.dtype(np.uint8)


class EngineMethods:
    """`_engine` may be a stand-in that calls a subclass's hooks. `_guard` is always the engine itself."""

    def reset(self, *, seed=None, options=None):
        """Reset the environments, or those in `options["reset_mask"]`, and return all observations and the infos.

        An integer `seed` gives environment `i` the seed `seed + i`. A list of seeds or of options has one for each.
        """
        with enter(self, "reset"):
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()

    def reset_async(self, seed=None, options=None):
        """Start a `reset` with that `seed` and those `options`, and return at once. `reset_wait` gives its result."""
        keywords = self._reset_keywords(seed, options)
        if isinstance(sys.exc_info()[1], KeyboardInterrupt):  # it may have come after a `step_async`, unseen
            self._engine.give_up()
        self._engine.start_resets(keywords, "reset_async")

    def reset_wait(self, timeout=None):
        """The result of `reset_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._engine.finish_resets(timeout, "reset_wait")

    def step(self, actions):
        """Step every environment. Returns batches of observations, rewards, terminations, truncations and infos."""
        cdef Guard guard = enter(self, "step")
        try:
            self.step_async(actions)
            return self.step_wait()
        except KeyboardInterrupt:  # in a subclass's `step_async` or `step_wait`
            self._engine.give_up()
            raise
        finally:
            guard.leave()

    def step_async(self, actions):
        """Start a `step` and return at once. `step_wait` gives its result."""
        self._engine.start_steps(actions, None, "step_async")

    def step_wait(self, timeout=None):
        """The result of `step_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._engine.finish_lock_step(timeout, "step_wait")

    def send(self, actions, env_ids=None):
        """Start a step in the environments `env_ids`, or in all. Row `i` of `actions` is for `env_ids[i]`."""
        self._engine.start_steps(actions, check_ids(env_ids, self.num_envs), "send")

    def send_reset(self, env_ids=None, *, seed=None, options=None):
        """Start a reset in the environments `env_ids`, or in all, in place of any autoreset that is due.

        `recv` gives it as a row with the reset's observation and info, a reward of 0 and both flags false. An integer
        `seed` gives environment `i` the seed `seed + i`. A list of seeds or of options has one for each of `env_ids`.
        """
        self._engine.start_resets(self._send_reset_keywords(seed, options, env_ids), "send_reset", True)

    def recv(self, batch_size=None, timeout=None, *, env_ids=None):
        """The first `batch_size` to finish, in that order; or `env_ids`, in theirs; or all that are pending, by id.

        A worker's steps that end within 0.2 ms may count as simultaneous. After a `multiprocessing.TimeoutError`, or
        one environment's exception, the other results can still be had.
        """
        if batch_size is not None and env_ids is not None:
            raise ValueError("`recv` takes `batch_size`, for the first to finish, or `env_ids`, but not both")
        chosen = None if env_ids is None else check_ids(env_ids, self.num_envs)
        count = batch_size if type(batch_size) is int and batch_size >= 0 else arguments.batch_size(batch_size)
        cdef Guard guard = enter(self, "recv")
        try:
            results, ids = self._engine.finish_steps(count, chosen, timeout, "recv")
            return new_steps(results + (ids,), kinds_of(self._row_kinds, ids))
        finally:
            guard.leave()

    def call(self, /, *args, **kwargs):
        """`call(name, *args, **kwargs)` calls the method `name` of every environment, or gets that attribute."""
        name, args = name_and_arguments(args, kwargs)
        with enter(self, "call"):
            self.call_async(name, *args, **kwargs)
            return self.call_wait()

    def call_async(self, /, *args, **kwargs):
        """Start a `call` and return at once. `call_wait` gives its result."""
        name, args = name_and_arguments(args, kwargs)
        self._start_call(calls.allowed(name), args, kwargs)

    def call_wait(self, timeout=None):
        """The result of `call_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._engine.finish_calls(timeout, "call_wait")

    def _reset_keywords(self, seed, options):
        return arguments.reset_keywords(seed, options, self.num_envs)

    def _send_reset_keywords(self, seed, options, env_ids):
        return arguments.send_reset_keywords(seed, options, list(check_ids(env_ids, self.num_envs)))

    def _start_call(self, name, args, kwargs):
        self._engine.start_calls(calls.call, [(name, args, kwargs)] * self.num_envs, None, "call_async")

    def _check_step(self, actions, env_ids):
        """Raise what `send` would, but start nothing."""
        self._guard.start_steps(actions, check_ids(env_ids, self.num_envs), "step", True)

    def __del__(self):
        if hasattr(self, "_guard"):
            self._guard.finalize(self._close_as_subclass)


class LayerMethods(EngineMethods):
    """The same for a wrapper or `AgentsAsEnvs`, whose `_relay` converts what goes down and what comes up."""

    def reset(self, seed=None, options=None):
        cdef Relay relay = self._relay
        with relay.enter("reset"):
            return relay.pass_resets_up(self, relay.start_reset(relay.beneath(self, "reset"), seed, options))

    def reset_async(self, seed=None, options=None):
        cdef Relay relay = self._relay
        with relay.enter("reset_async"):
            relay.start_reset(relay.beneath(self, "reset_async"), seed, options)

    def reset_wait(self, timeout=None):
        cdef Relay relay = self._relay
        with relay.enter("reset_wait"):
            return relay.pass_resets_up(self, relay.beneath(self, "reset_wait")(timeout))

    def step(self, actions):
        cdef Relay relay = (<Relay?>self._relay).enter("step")
        try:
            relay.prepare_step(self, actions, relay.everyone)
            actions = relay.pass_actions_down(self, actions, relay.everyone)
            return relay.pass_steps_up(self, relay.beneath(self, "step")(actions), relay.everyone)
        finally:
            relay.leave()

    def step_async(self, actions):
        cdef Relay relay = (<Relay?>self._relay).enter("step_async")
        try:
            method = relay.beneath(self, "step_async")
            relay.prepare_step(self, actions, relay.everyone)
            method(relay.pass_actions_down(self, actions, relay.everyone))
        finally:
            relay.leave()

    def step_wait(self, timeout=None):
        cdef Relay relay = (<Relay?>self._relay).enter("step_wait")
        try:
            return relay.pass_steps_up(self, relay.beneath(self, "step_wait")(timeout), relay.everyone)
        finally:
            relay.leave()

    def send(self, actions, env_ids=None):
        cdef Relay relay = (<Relay?>self._relay).enter("send")
        try:
            method, ids = relay.beneath(self, "send"), relay.checked_ids(env_ids)
            relay.prepare_step(self, actions, ids)
            relay.send(self, method, actions, ids)
        finally:
            relay.leave()

    def send_reset(self, env_ids=None, *, seed=None, options=None):
        cdef Relay relay = self._relay
        with relay.enter("send_reset"):
            relay.send_reset(relay.beneath(self, "send_reset"), relay.checked_ids(env_ids), seed, options)

    def recv(self, batch_size=None, timeout=None, *, env_ids=None):
        cdef Relay relay = (<Relay?>self._relay).enter("recv")
        try:
            steps = relay.recv(relay.beneath(self, "recv"), batch_size, timeout, env_ids)
            ids = relay.checked_ids(steps[5])
            return new_steps(relay.pass_steps_up(self, steps[:5], ids) + (steps[5],), kinds_of(self._row_kinds, ids))
        finally:
            relay.leave()

    def _check_step(self, actions, env_ids):
        cdef Relay relay = self._relay
        relay.send(self, relay.beneath(self, "_check_step"), actions, relay.checked_ids(env_ids))

    def __del__(self):
        """Under Gymnasium 1.1 one that is dropped, or whose arguments are refused, would close what lies beneath."""


for _name, _method in vars(LayerMethods).items():
    if not _name.startswith("_"):
        _method.__doc__ = getattr(EngineMethods, _name).__doc__


@cython.auto_pickle(True)
cdef class Relay(Guard):
    """How calls pass through one layer. A `method` is that of the vector environment beneath, as `beneath` gave it."""

    def __init__(self, Py_ssize_t num_envs):
        self.everyone = np.arange(num_envs, dtype=np.int64)
        self.everyone.flags.writeable = False

    cpdef beneath(self, layer, str name):
        """The attribute `name` of what lies beneath."""
        raise NotImplementedError

    cpdef start_reset(self, method, seed, options):
        return method(seed=seed, options=options)

    cpdef send_reset(self, method, cnp.ndarray env_ids, seed, options):
        method(env_ids, seed=seed, options=options)

    cpdef send(self, layer, method, actions, cnp.ndarray env_ids):
        method(self.pass_actions_down(layer, actions, env_ids) if env_ids.size else actions, env_ids)

    cpdef recv(self, method, batch_size, timeout, env_ids):
        """The five results from beneath, and their ids as this layer numbers them."""
        return method(batch_size, timeout, env_ids=env_ids)

    cdef int prepare_step(self, layer, actions, cnp.ndarray env_ids) except -1:
        """Raise if the layer is in no state for this step."""
        return 0

    cpdef pass_actions_down(self, layer, actions, cnp.ndarray env_ids):
        """The batch to pass down."""
        raise NotImplementedError

    cpdef tuple pass_resets_up(self, layer, given):
        """The two results to pass up."""
        raise NotImplementedError

    cpdef tuple pass_steps_up(self, layer, given, cnp.ndarray env_ids):
        """The five results to pass up."""
        raise NotImplementedError

    cpdef cnp.ndarray checked_ids(self, env_ids):
        return self.everyone if env_ids is None else (<EnvIds>check_ids(env_ids, self.everyone.shape[0])).to_array()


cdef inline Guard enter(object envs, str caller):
    cdef Guard guard = envs._guard
    return guard.enter(caller)


cdef cnp.ndarray kinds_of(bytearray row_kinds, cnp.ndarray env_ids):
    """Those of some environments. `env_ids` are int64 and contiguous."""
    cdef cnp.ndarray kinds = new_array(UINT8, 1, env_ids.shape)
    cdef Py_ssize_t row
    for row in range(env_ids.shape[0]):
        if not 0 <= (<int64_t*>env_ids.data)[row] < len(row_kinds):  # a user's method may have had them
            raise ValueError("a wrapper has changed its `env_ids` in place")
        kinds.data[row] = (<char*>row_kinds)[(<int64_t*>env_ids.data)[row]]
    return kinds


cdef object new_steps(tuple fields, cnp.ndarray row_kinds):
    steps = tuple.__new__(Steps, fields)
    steps._row_kinds = row_kinds
    return steps


cdef tuple name_and_arguments(tuple args, dict kwargs):
    """The keyword `name` is the method's own, unless nothing else names the method."""
    if not args and "name" not in kwargs:
        raise TypeError("`call` needs the `name` of a method or an attribute")
    return (args[0], args[1:]) if args else (kwargs.pop("name"), ())
