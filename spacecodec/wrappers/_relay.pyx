"""The way of a step through one wrapper: actions go down through its methods, and results come up through them."""

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint8_t

from spacecodec._codec.trees cimport tree_of
from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec.wrappers._batches cimport pick
from spacecodec.wrappers._results cimport ENDED, FIRST, STEPPED, Episodes, Results, results_of

from collections.abc import Mapping
from copy import copy

import numpy as np
from gymnasium.error import ResetNeeded

from spacecodec._codec.messages import with_advice
from spacecodec._engine.protocol.ids import check_ids
from spacecodec.errors import EncodeError
from spacecodec.vector import Steps
from spacecodec.wrappers import _chain

cnp.import_array()

NO_ROWS = slice(0)
cdef str ACTIONS_ADVICE = "Give the wrapper a batch of actions that fits its `action_space`"
cdef str OBSERVATIONS_ADVICE = "A wrapper that changes the form of observations must set `single_observation_space`"


class Stepping:
    """The methods of `Wrapper` that carry batches."""

    def reset(self, seed=None, options=None):
        """Reset the environments, or those in `options["reset_mask"]`, and return all observations and the infos."""
        cdef Relay relay = enter(self)
        try:
            return relay.resets(self, relay.start_reset(self.env.reset, seed, options))
        finally:
            leave(relay)

    def reset_async(self, seed=None, options=None):
        """Start a `reset` and return at once. `reset_wait` gives its result."""
        cdef Relay relay = enter(self)
        try:
            relay.start_reset(relay.inner(self, "reset_async"), seed, options)
        finally:
            leave(relay)

    def reset_wait(self, timeout=None):
        """The result of `reset_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        cdef Relay relay = enter(self)
        try:
            return relay.resets(self, relay.wait(relay.inner(self, "reset_wait"), timeout))
        finally:
            leave(relay)

    def step(self, actions):
        """Step every environment. Returns batches of observations, rewards, terminations, truncations and infos."""
        cdef Relay relay = enter(self)
        try:
            actions = relay.actions(self, actions, relay.everyone)
            return relay.steps(self, relay.wait(self.env.step, actions), relay.everyone)
        finally:
            leave(relay)

    def step_async(self, actions):
        """Start a `step` and return at once. `step_wait` gives its result."""
        cdef Relay relay = enter(self)
        try:
            relay.inner(self, "step_async")(relay.actions(self, actions, relay.everyone))
        finally:
            leave(relay)

    def step_wait(self, timeout=None):
        """The result of `step_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        cdef Relay relay = enter(self)
        try:
            return relay.steps(self, relay.wait(relay.inner(self, "step_wait"), timeout), relay.everyone)
        finally:
            leave(relay)

    def send(self, actions, env_ids=None):
        """Start a step in the environments `env_ids`, or in all. Row `i` of `actions` is for `env_ids[i]`."""
        cdef Relay relay = enter(self)
        try:
            send, ids = relay.inner(self, "send"), relay.checked(env_ids)
            send(relay.actions(self, actions, ids) if ids.size else actions, ids)
        finally:
            leave(relay)

    def send_reset(self, env_ids=None, *, seed=None, options=None):
        """Start a reset in the environments `env_ids`, or in all. `recv` gives it as a row among the steps."""
        cdef Relay relay = enter(self)
        try:
            relay.send_reset(relay.inner(self, "send_reset"), relay.checked(env_ids), seed, options)
        finally:
            leave(relay)

    def recv(self, batch_size=None, timeout=None, *, env_ids=None):
        """The first `batch_size` to finish, in that order; or `env_ids`, in theirs; or all that are pending, by id."""
        cdef Relay relay = enter(self)
        try:
            steps = relay.recv(relay.inner(self, "recv"), batch_size, timeout, env_ids)
            return tuple.__new__(Steps, relay.steps(self, steps[:5], relay.checked(steps[5])) + (steps[5],))
        finally:
            leave(relay)

    def _alone(self, function, *args):
        cdef Relay relay = enter(self)
        try:
            return function(self, *args)
        finally:
            leave(relay)


cdef inline Relay enter(object wrapper):
    """Admit one thread at a time. What lies beneath does too, but not for as long as this wrapper's part takes."""
    cdef Relay relay = wrapper._relay
    cdef size_t thread = PyThread_get_thread_ident()
    with cython.critical_section(relay):
        if not relay.depth or relay.thread == thread:
            relay.thread, relay.depth = thread, relay.depth + 1
            return relay
    raise RuntimeError(f"{type(wrapper).__name__} is in use: a vector environment is for one thread at a time")


cdef inline void leave(Relay relay) noexcept:
    with cython.critical_section(relay):
        relay.depth -= 1


@cython.final
@cython.auto_pickle(True)
cdef class Relay:
    """What a wrapper keeps between calls. `overridden` names the methods that it has, so that no other costs time."""

    cdef readonly Episodes episodes
    cdef public object given_space  # of the observations that the wrapper's methods get
    cdef readonly object env_ids  # of the rows that the running method got
    cdef readonly object new_rows  # an index of those that count as new observations, or None for all

    cdef cnp.ndarray everyone
    cdef object mask  # of the latest reset
    cdef readonly cnp.ndarray lost  # the environments whose result an exception stopped on its way through
    cdef set reachable  # names that nothing stands in the way of
    cdef bint has_failed  # a call has, so there may be results that this wrapper has not seen
    cdef bint has_actions, has_observations, has_rewards, has_infos, has_on_reset, has_on_step, has_update
    cdef readonly bint follows_episodes
    cdef size_t thread  # the one that is inside, in `depth` calls
    cdef int depth

    def __init__(self, env, mode, overridden):
        self.episodes = Episodes(env.num_envs, mode, _chain.may_restart(env))
        self.given_space, self.lost = env.single_observation_space, np.zeros(env.num_envs, bool)
        self.env_ids = self.everyone = np.arange(env.num_envs, dtype=np.int64)
        self.everyone.flags.writeable, self.reachable = False, set()
        self.has_actions, self.has_observations = "actions" in overridden, "observations" in overridden
        self.has_rewards, self.has_infos = "rewards" in overridden, "infos" in overridden
        self.has_on_reset, self.has_on_step = "on_reset" in overridden, "on_step" in overridden
        self.has_update = "_update" in overridden
        self.follows_episodes = self.has_on_reset or self.has_on_step or self.has_update

    cpdef object inner(self, object wrapper, str name):
        """The attribute `name` of what the wrapper wraps, unless that would go round some wrapper."""
        if name not in self.reachable:
            if obstacle := _chain.obstacle(wrapper, name):
                raise AttributeError(obstacle)
            self.reachable.add(name)
        return getattr(wrapper.env, name)

    cdef cnp.ndarray checked(self, object env_ids):
        return self.everyone if env_ids is None else (<EnvIds>check_ids(env_ids, self.everyone.shape[0])).to_array()

    cdef object wait(self, object method, object argument):
        try:
            return method(argument)
        except BaseException:
            self.has_failed = True
            raise

    cdef object recv(self, object method, object batch_size, object timeout, object env_ids):
        try:
            return method(batch_size, timeout, env_ids=env_ids)
        except BaseException:
            self.has_failed = True
            raise

    cdef int send_reset(self, object method, cnp.ndarray env_ids, object seed, object options) except -1:
        try:
            method(env_ids, seed=seed, options=options)
        except KeyboardInterrupt:  # it may have started
            self.episodes.resetting[env_ids] = self.has_failed = True
            raise
        self.episodes.resetting[env_ids], self.lost[env_ids] = True, False
        return 0

    cdef object start_reset(self, object method, object seed, object options):
        mask = None
        if isinstance(options, Mapping) and "reset_mask" in options:  # Gymnasium's classes take it out
            options, mask = dict(options), copy(options["reset_mask"])
        try:
            given = method(seed=seed, options=options)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):  # `reset_wait` may follow
                self.mask = mask
            self.has_failed = True
            raise
        self.mask = mask
        return given

    cdef object actions(self, object wrapper, object actions, cnp.ndarray env_ids):
        if self.has_failed and self.follows_episodes:
            self.catch_up(wrapper, env_ids)
        try:
            return self.run(wrapper.actions, actions, env_ids, None) if self.has_actions else actions
        except EncodeError as error:
            raise with_advice(error, ACTIONS_ADVICE)

    cdef int catch_up(self, object wrapper, cnp.ndarray env_ids) except -1:
        """Before a step, take in or refuse to do without any result that was missed. It may have ended an episode."""
        relays = [vars(layer).get("_relay") for layer in _chain.layers(wrapper)]
        lost = np.any([relay.lost for relay in relays if type(relay) is Relay], axis=0)
        if lost[env_ids].any():
            raise ResetNeeded(
                f"Reset environments {np.flatnonzero(lost).tolist()}: an exception struck inside a wrapper, "
                f"and {type(wrapper).__name__} may have missed their last result."
            )
        survivors = _chain.survivors(wrapper)
        if replaced := sorted(survivors.intersection(env_ids.tolist())):  # the step would drop those results
            if obstacle := _chain.obstacle(wrapper, "recv"):
                message = f"Call `reset()`: {type(wrapper).__name__} has not seen the results of the step that failed."
                raise ResetNeeded(f"{message} {obstacle}")
            wrapper.recv(env_ids=replaced)
        if self.episodes.resetting.any():  # a `send_reset` that raised gives no row
            self.episodes.resetting &= np.isin(self.everyone, wrapper.unwrapped.pending_ids)
        self.has_failed = len(survivors) > len(replaced) or lost.any()
        return 0

    cdef object run(self, object method, object batch, object env_ids, object new_rows):
        self.env_ids, self.new_rows = env_ids, new_rows
        try:
            result = method(batch)
        finally:
            self.env_ids, self.new_rows = self.everyone, None
        if result is None and batch is not None:
            raise TypeError(f"`{getattr(method, '__qualname__', method)}` gave None, where it must return the batch")
        return result

    cdef int note_loss(self, object rows, object error) except -1:
        self.lost[rows] = self.has_failed = True
        if isinstance(error, EncodeError):
            with_advice(error, OBSERVATIONS_ADVICE)
        return 0

    cdef tuple resets(self, object wrapper, object given):
        cdef Results results = results_of(given, self.everyone, self.everyone.shape[0])
        mask = None if self.mask is None else np.asarray(self.mask, bool)
        rows = slice(None) if mask is None else mask
        try:
            self.lost[rows] = False
            self.episodes.mark_resets(results, rows)
            if self.has_update:
                wrapper._update(results)
            self.begin_episodes(wrapper, results, 0)
            if self.has_infos:
                results.infos = self.run(wrapper.infos, results.infos, self.everyone, None)
            if self.has_observations:
                results.observations = self.run(wrapper.observations, results.observations, self.everyone, mask)
        except BaseException as error:
            self.note_loss(rows, error)
            raise
        return results.observations, results.infos

    cdef tuple steps(self, object wrapper, object given, cnp.ndarray env_ids):
        cdef Results results
        try:
            results = results_of(given, env_ids, self.everyone.shape[0])
            self.pass_up(wrapper, results)
        except BaseException as error:
            self.note_loss(env_ids, error)
            raise
        return results.observations, results.rewards, results.terminations, results.truncations, results.infos

    cdef int pass_up(self, object wrapper, Results results) except -1:
        """Each part is transformed while the wrapper's state is that of the part's own episode."""
        if self.follows_episodes:
            self.episodes.mark_steps(results)
        if self.has_update:
            wrapper._update(results)
        rows = finals = None
        if self.episodes.resets_same_step and (self.has_observations or self.has_on_step):
            rows = results.final_rows()
            finals = None if rows is None else results.read_finals(self.given_space, rows)
        if self.has_on_step and results.all_marks & STEPPED:
            self.report_steps(wrapper, results, rows, finals)
        self.begin_episodes(wrapper, results, 0)
        if self.has_rewards:
            results.rewards = self.run(wrapper.rewards, results.rewards, results.env_ids, None)
        if self.has_infos:
            results.infos = self.run(wrapper.infos, results.infos, results.env_ids, None)
        cdef bint has_finals = self.has_observations and rows is not None
        if has_finals and self.has_on_reset:
            finals = self.run(wrapper.observations, finals, results.env_ids[rows], NO_ROWS)
        self.begin_episodes(wrapper, results, ENDED)
        if self.has_observations:
            results.observations = self.run(wrapper.observations, results.observations, results.env_ids, None)
        if has_finals and not self.has_on_reset:  # now that the others have entered any statistics
            finals = self.run(wrapper.observations, finals, results.env_ids[rows], NO_ROWS)
        return results.write_finals(wrapper.single_observation_space, rows, finals) if has_finals else 0

    cdef int begin_episodes(self, object wrapper, Results results, uint8_t ended) except -1:
        """Call `on_reset` for the first rows of episodes: those that have also ENDED one, or those that have not."""
        if self.has_on_reset and results.all_marks & FIRST:
            if len(rows := results.rows_marked(FIRST | ENDED, FIRST | ended)):
                wrapper.on_reset(pick(tree_of(self.given_space), results.observations, rows), results.env_ids[rows])
        return 0

    cdef int report_steps(self, object wrapper, Results results, object final_rows, object finals) except -1:
        """Call `on_step`. The rows with a final observation go apart, with that and with their final info."""
        rows = results.rows_marked(STEPPED if final_rows is None else STEPPED | ENDED, STEPPED)
        if len(rows):
            observations = pick(tree_of(self.given_space), results.observations, rows)
            wrapper.on_step(steps_at(results, rows, observations, results.infos))
        if final_rows is not None:
            wrapper.on_step(steps_at(results, final_rows, finals, as_at_the_end(results.infos)))
        return 0


cdef object as_at_the_end(object infos):
    if isinstance(infos, list):
        return [as_at_the_end(info) for info in infos]
    return {**infos, **infos["final_info"]} if isinstance(infos.get("final_info"), dict) else infos


cdef object steps_at(Results results, cnp.ndarray rows, object observations, object infos):
    parts = results.rewards, results.terminations, results.truncations, infos, results.env_ids
    return Steps(observations, *[rows_of(part, rows, results.count) for part in parts])


cdef object rows_of(object part, cnp.ndarray rows, Py_ssize_t count):
    """What is no batch, as an info that a wrapper has added need not be, stays whole."""
    if isinstance(part, dict):
        return {key: rows_of(member, rows, count) for key, member in part.items()}
    if isinstance(part, list) and len(part) == count:
        return [part[row] for row in rows]
    return part[rows] if getattr(part, "shape", ())[:1] == (count,) else part
