"""The way of a step through one wrapper: actions go down through its methods, and results come up through them."""

cimport cython
cimport numpy as cnp

from spacecodec._codec.trees cimport tree_of
from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec.wrappers._batches cimport pick, replace
from spacecodec.wrappers._results cimport FIRST, STEPPED, Episodes, Results, results_of

from collections.abc import Mapping
from copy import copy

import numpy as np
from gymnasium.error import ResetNeeded

from spacecodec._engine.protocol.ids import check_ids
from spacecodec.vector import Steps
from spacecodec.wrappers import _chain

cnp.import_array()

cdef object NO_ROWS = slice(0)


class Stepping:
    """The methods of `Wrapper` that carry batches. They are compiled so that Ctrl-C cannot lose a result on its way."""

    def reset(self, seed=None, options=None):
        """Reset the environments, or those in `options["reset_mask"]`, and return all observations and the infos."""
        cdef Relay relay = self._relay
        options, mask = with_mask(options)
        return relay.resets(self, self.env.reset(seed=seed, options=options), mask)

    def reset_async(self, seed=None, options=None):
        """Start a `reset` and return at once."""
        cdef Relay relay = self._relay
        options, mask = with_mask(options)
        relay.inner(self, "reset_async")(seed=seed, options=options)
        relay.mask = mask

    def reset_wait(self, timeout=None):
        """The result of `reset_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        cdef Relay relay = self._relay
        return relay.resets(self, relay.inner(self, "reset_wait")(timeout), relay.mask)

    def step(self, actions):
        """Step every environment. Returns batches of observations, rewards, terminations, truncations and infos."""
        cdef Relay relay = self._relay
        actions = relay.actions(self, actions, relay.everyone)
        return relay.steps(self, relay.wait(self.env.step, actions), relay.everyone)

    def step_async(self, actions):
        """Start a `step` and return at once."""
        cdef Relay relay = self._relay
        relay.inner(self, "step_async")(relay.actions(self, actions, relay.everyone))

    def step_wait(self, timeout=None):
        """The result of `step_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        cdef Relay relay = self._relay
        return relay.steps(self, relay.wait(relay.inner(self, "step_wait"), timeout), relay.everyone)

    def send(self, actions, env_ids=None):
        """Start a step in the environments `env_ids`, or in all. Row `i` of `actions` is for `env_ids[i]`."""
        cdef Relay relay = self._relay
        send, ids = relay.inner(self, "send"), relay.checked(env_ids)
        send(relay.actions(self, actions, ids), ids)

    def send_reset(self, env_ids=None, *, seed=None, options=None):
        """Start a reset in the environments `env_ids`, or in all. `recv` gives it as a row among the steps."""
        cdef Relay relay = self._relay
        send_reset, ids = relay.inner(self, "send_reset"), relay.checked(env_ids)
        try:
            send_reset(ids, seed=seed, options=options)
        except KeyboardInterrupt:  # it may have started
            relay.episodes.resetting[ids] = relay.has_failed = True
            raise
        relay.episodes.resetting[ids] = True

    def recv(self, batch_size=None, timeout=None, *, env_ids=None):
        """The first `batch_size` to finish, in that order; or `env_ids`, in theirs; or all that are pending, by id."""
        cdef Relay relay = self._relay
        recv = relay.inner(self, "recv")
        try:
            steps = recv(batch_size, timeout, env_ids=env_ids)
        except BaseException:
            relay.has_failed = True
            raise
        return Steps._make(relay.steps(self, steps[:5], relay.checked(steps[5])) + (steps[5],))


cdef tuple with_mask(object options):
    """The options, and their `reset_mask` or None. Both are copies, since Gymnasium takes the mask out."""
    if isinstance(options, Mapping) and "reset_mask" in options:
        return dict(options), copy(options["reset_mask"])
    return options, None


@cython.final
@cython.auto_pickle(True)
cdef class Relay:
    """What a wrapper keeps between calls. `overridden` names the methods that it has, so that no other costs time."""

    cdef readonly Episodes episodes
    cdef public object given_space  # of the observations that the wrapper's methods get
    cdef readonly object env_ids  # of the rows that the running method got
    cdef readonly object new_rows  # an index of those that count as new observations, or None for all

    cdef cnp.ndarray everyone
    cdef object mask  # of the pending `reset_async`
    cdef set reachable  # names that nothing stands in the way of
    cdef bint has_failed  # a wait has, so results may be pending that the caller need not receive
    cdef bint has_actions, has_observations, has_rewards, has_infos, has_on_reset, has_on_step, has_update
    cdef readonly bint follows_episodes

    def __init__(self, env, mode, overridden):
        self.episodes, self.given_space = Episodes(env.num_envs, mode), env.single_observation_space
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

    cdef object actions(self, object wrapper, object actions, cnp.ndarray env_ids):
        if self.has_failed and self.follows_episodes:
            self.catch_up(wrapper, env_ids)
        return self.run(wrapper.actions, actions, env_ids, None) if self.has_actions else actions

    cdef int catch_up(self, object wrapper, cnp.ndarray env_ids) except -1:
        """Receive the survivors of a failed step that a new one would replace, since one may have ended an episode."""
        survivors = _chain.survivors(wrapper)
        if replaced := sorted(survivors.intersection(env_ids.tolist())):
            if obstacle := _chain.obstacle(wrapper, "recv"):
                message = f"Call `reset()`: {type(wrapper).__name__} has not seen the results of the step that failed."
                raise ResetNeeded(f"{message} {obstacle}")
            wrapper.recv(env_ids=replaced)
        if self.episodes.resetting.any():  # a `send_reset` that raised gives no row
            self.episodes.resetting &= np.isin(self.everyone, wrapper.unwrapped.pending_ids)
        self.has_failed = len(survivors) > len(replaced)
        return 0

    cdef object run(self, object method, object batch, object env_ids, object new_rows):
        self.env_ids, self.new_rows = env_ids, new_rows
        try:
            return method(batch)
        finally:
            self.env_ids, self.new_rows = self.everyone, None

    cdef tuple resets(self, object wrapper, object given, object mask):
        cdef Results results = results_of(given, self.everyone, self.everyone.shape[0])
        mask = None if mask is None else np.asarray(mask, bool)
        self.episodes.mark_resets(results, mask)
        if self.has_update:
            wrapper._update(results)
        self.begin_episodes(wrapper, results)
        if self.has_observations:
            results.observations = self.run(wrapper.observations, results.observations, self.everyone, mask)
        return results.observations, self.infos(wrapper, results)

    cdef tuple steps(self, object wrapper, object given, cnp.ndarray env_ids):
        cdef Results results = results_of(given, env_ids, self.everyone.shape[0])
        if self.follows_episodes:
            self.episodes.mark_steps(results)
        if self.has_update:
            wrapper._update(results)
        rows = finals = None
        if self.episodes.resets_same_step and (self.has_observations or self.has_on_step):
            rows = results.final_rows()
            finals = None if rows is None else results.read_finals(self.given_space, rows)
        if self.has_on_step and results.all_marks & STEPPED:
            wrapper.on_step(self.transitions(results, rows, finals))
        if self.has_rewards:
            results.rewards = self.run(wrapper.rewards, results.rewards, env_ids, None)
        if self.has_observations:
            self.observations(wrapper, results, rows, finals)
        else:
            self.begin_episodes(wrapper, results)
        infos = self.infos(wrapper, results)
        return results.observations, results.rewards, results.terminations, results.truncations, infos

    cdef int observations(self, object wrapper, Results results, object rows, object finals) except -1:
        """Final observations need their own episode's state, but else go last, after the others have been counted."""
        if rows is not None and self.has_on_reset:
            finals = self.run(wrapper.observations, finals, results.env_ids[rows], NO_ROWS)
        self.begin_episodes(wrapper, results)
        results.observations = self.run(wrapper.observations, results.observations, results.env_ids, None)
        if rows is not None:
            if not self.has_on_reset:
                finals = self.run(wrapper.observations, finals, results.env_ids[rows], NO_ROWS)
            results.write_finals(wrapper.single_observation_space, rows, finals)
        return 0

    cdef int begin_episodes(self, object wrapper, Results results) except -1:
        if self.has_on_reset and results.all_marks & FIRST:
            rows = results.rows_marked(FIRST)
            wrapper.on_reset(pick(tree_of(self.given_space), results.observations, rows), results.env_ids[rows])
        return 0

    cdef object infos(self, object wrapper, Results results):
        return self.run(wrapper.infos, results.infos, results.env_ids, None) if self.has_infos else results.infos

    cdef object transitions(self, Results results, object final_rows, object finals):
        """The rows that are steps, each with the observation that it led to."""
        observations, rows = results.observations, results.rows_marked(STEPPED)
        if final_rows is not None:
            observations = replace(tree_of(self.given_space), observations, final_rows, finals)
        rest = results.rewards, results.terminations, results.truncations, results.infos, results.env_ids
        if len(rows) == results.count:
            return Steps(observations, *rest)
        return Steps(pick(tree_of(self.given_space), observations, rows), *[rows_of(part, rows) for part in rest])


cdef object rows_of(object part, cnp.ndarray rows):
    if isinstance(part, dict):
        return {key: rows_of(member, rows) for key, member in part.items()}
    return [part[row] for row in rows] if isinstance(part, list) else part[rows]
