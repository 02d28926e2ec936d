"""The way of a step through one wrapper: actions go down through its methods, and results come up through them."""

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint8_t

from spacecodec._codec.leaves cimport ArrayLeaf, has_axes
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport Shape, one_axis
from spacecodec._codec.take cimport tree_of
from spacecodec._engine.protocol.batches cimport EnvIds
from spacecodec._wire.arrays cimport cast, new_array

from collections.abc import Mapping
from copy import copy

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._codec.messages import misfit, show, with_advice
from spacecodec._engine.protocol.batches import check_ids
from spacecodec._wire.tensors import to_numpy
from spacecodec.errors import EncodeError
from spacecodec.vector import Steps
from spacecodec.wrappers import _chain

cnp.import_array()


cdef object stack(Tree tree, list values, object model):
    """The batch of `values`, with arrays like those of the batch `model`."""
    cdef list parts = tree.split(model), rows = [tree.split(value) for value in values]
    cdef LeafNode leaf
    cdef Shape shape
    for leaf in tree.leaves:
        column = [row[leaf.index] for row in rows]
        if leaf.is_array:
            parts[leaf.index] = like(<ArrayLeaf>leaf, parts[leaf.index]).fit_batch(column, one_axis(&shape, len(rows)))
        else:
            parts[leaf.index] = leaf.rebatch(column)
    return tree.root.join(parts)


cdef ArrayLeaf like(ArrayLeaf leaf, object model):
    if not cnp.PyArray_Check(model) or (model.dtype == leaf.dtype and model.shape[1:] == leaf.shape):
        return leaf
    cdef ArrayLeaf other = ArrayLeaf(model.shape[1:], model.dtype, False)
    other.bind(leaf.path, [])
    return other


cdef list unstack(Tree tree, object batch, Py_ssize_t count):
    """The `count` values of a batch."""
    cdef list parts = tree.split(batch)
    cdef LeafNode leaf
    for leaf in tree.leaves:
        parts[leaf.index] = leaf.unbatch(parts[leaf.index])
        if len(parts[leaf.index]) != count:
            raise misfit(leaf.path, f"{count} rows", str(len(parts[leaf.index])), "Return a row for each row given")
        if leaf.is_array and not (<ArrayLeaf>leaf).reads_as_scalar and not (<ArrayLeaf>leaf).ndim:
            parts[leaf.index] = [np.asarray(number) for number in parts[leaf.index]]  # a Box with no axes
    return [tree.root.join([part[row] for part in parts]) for row in range(count)]


cdef object pick(Tree tree, object batch, cnp.ndarray rows):
    """A new batch of those rows."""
    cdef list parts = tree.split(batch)
    cdef LeafNode leaf
    for leaf in tree.leaves:
        if hasattr(parts[leaf.index], "ndim"):
            parts[leaf.index] = parts[leaf.index][rows]
        else:
            values = leaf.unbatch(parts[leaf.index])
            parts[leaf.index] = leaf.rebatch([values[row] for row in rows])
    return tree.root.join(parts)


cdef object replace(Tree tree, object batch, cnp.ndarray rows, object others):
    """A copy of `batch`, whose leaves are arrays, in which `rows` are those of `others`."""
    cdef list parts = tree.split(batch), new = tree.split(others)
    for i in range(len(parts)):
        parts[i] = np.array(parts[i])
        parts[i][rows] = new[i]
    return tree.root.join(parts)


cdef cnp.ndarray as_array_batch(ArrayLeaf leaf, object batch):
    """A leaf's batch as an array of numbers, in any dtype, with one leading axis and then the leaf's own."""
    cdef cnp.ndarray array = leaf.numbers_of(batch)
    cdef Shape shape
    if array.ndim == 0:
        raise misfit(leaf.path, f"a batch of values of shape {leaf.shape}", show(batch), "Give it a leading axis")
    if array.ndim == leaf.ndim + 1 and has_axes(array, 1, leaf.dims, leaf.ndim):
        return array
    return leaf.reshape_batch(array, one_axis(&shape, array.shape[0]))


cdef cnp.dtype BOOL = np.dtype(np.bool_), UINT8 = np.dtype(np.uint8)


cdef Results results_of(object given, cnp.ndarray env_ids, Py_ssize_t num_envs):
    """`given` is what `reset` or `step` returned. `env_ids` are int64 and contiguous."""
    cdef Results results = Results.__new__(Results)
    cdef Py_ssize_t row
    if len(given) == 2:
        results.observations, results.infos = given
    else:
        results.observations, results.rewards, results.terminations, results.truncations, results.infos = given
        if results.rewards is None:
            raise TypeError("a step gave None for its rewards")
    results.env_ids, results.count, results.num_envs = env_ids, env_ids.shape[0], num_envs
    for row in range(results.count):  # they are about to index raw memory, and a user's method has had them
        if not 0 <= id_at(results, row) < num_envs:
            raise ValueError("a wrapper has changed its `env_ids` in place")
    return results


@cython.final
cdef class Results:
    """A wrapper replaces its parts, and never changes one in place. A reset has None for rewards and flags.

    Final observations come in three forms: Gymnasium's array of objects with its mask, an entry in each of a list of
    infos, and a whole batch with no mask, as ALE's own vector environment has it. Each goes on in the form it came in.
    """

    cdef cnp.ndarray rows_marked(self, uint8_t among, uint8_t marks):
        """The rows that have, of the marks `among`, exactly `marks`."""
        return np.flatnonzero(self.marks & among == marks)

    cdef object final_rows(self):
        """The rows that have a final observation, or None."""
        if isinstance(self.infos, list):
            mask = ["final_obs" in info for info in self.infos]
        elif "final_obs" not in self.infos:
            return None
        elif (mask := self.infos.get("_final_obs")) is None:
            mask = to_numpy(self.terminations) | to_numpy(self.truncations)
        rows = to_numpy(mask).nonzero()[0]
        return rows if len(rows) else None

    cdef object read_finals(self, object space, cnp.ndarray rows):
        """The final observations of `rows`, as a batch like that of the others."""
        if isinstance(self.infos, list):
            return stack(tree_of(space), [self.infos[row]["final_obs"] for row in rows], self.observations)
        finals = self.infos["final_obs"]
        if has_whole_batch(self.infos):
            return pick(tree_of(space), finals, rows)
        return stack(tree_of(space), [finals[row] for row in rows.tolist()], self.observations)

    cdef int write_finals(self, object space, cnp.ndarray rows, object finals) except -1:
        """The inverse, once the other observations are of `space` too."""
        if isinstance(self.infos, list):
            self.infos = list(self.infos)
            for row, final in zip(rows, unstack(tree_of(space), finals, len(rows))):
                self.infos[row] = {**self.infos[row], "final_obs": final}
        elif "final_obs" not in self.infos:  # the wrapper has taken it out
            pass
        elif has_whole_batch(self.infos):
            self.infos = {**self.infos, "final_obs": replace(tree_of(space), self.observations, rows, finals)}
        else:
            objects = np.empty(self.count, object)
            for row, final in zip(rows.tolist(), unstack(tree_of(space), finals, len(rows))):
                objects[row] = final
            self.infos = {**self.infos, "final_obs": objects}
        return 0


cdef inline bint has_whole_batch(object infos) except -1:
    finals = infos["final_obs"]
    return "_final_obs" not in infos and not (cnp.PyArray_Check(finals) and cnp.PyArray_ISOBJECT(finals))


@cython.final
@cython.auto_pickle(True)
cdef class Episodes:
    """For each environment: whether its last row `ended` an episode, or was `restarted`, and if it is `resetting`.

    The last is true from a `send_reset` until its row arrives, which looks like any step's.
    """

    cdef bint resets_next_step
    cdef bint resets_same_step
    cdef bint may_restart
    cdef readonly cnp.ndarray ended
    cdef cnp.ndarray restarted
    cdef cnp.ndarray resetting

    def __init__(self, Py_ssize_t num_envs, mode, bint may_restart):
        self.may_restart = may_restart
        self.resets_next_step, self.resets_same_step = mode is AutoresetMode.NEXT_STEP, mode is AutoresetMode.SAME_STEP
        self.ended, self.restarted, self.resetting = [np.zeros(num_envs, bool) for _ in range(3)]

    cdef int mark_resets(self, Results results, object chosen) except -1:
        """For the results of `reset`. `chosen` is an index of the environments that were."""
        results.marks, results.all_marks = np.zeros(results.count, np.uint8), NEW | RESET | FIRST
        results.marks[chosen] = results.all_marks
        self.ended[chosen] = self.restarted[chosen] = self.resetting[chosen] = False
        return 0

    cdef int mark_steps(self, Results results) except -1:
        cdef cnp.ndarray terminations = flags(results.terminations, results.count)
        cdef cnp.ndarray truncations = flags(results.truncations, results.count), restarts = None
        cdef Py_ssize_t row, env_id
        cdef uint8_t mark
        results.marks = new_array(UINT8, 1, terminations.shape)
        for row in range(results.count):
            env_id, mark = id_at(results, row), TERMINATED | ENDED if terminations.data[row] else 0
            if truncations.data[row] and self.may_restart:
                restarts = restarts_in(results, self.resets_same_step) if restarts is None else restarts
                mark |= RESTARTED if restarts.data[row] else 0
            mark |= ENDED if truncations.data[row] else 0
            mark = NEW | RESET | FIRST if self.resetting.data[env_id] else mark | place_in_episode(self, env_id, mark)
            self.ended.data[env_id], self.restarted.data[env_id] = mark & ENDED != 0, mark & RESTARTED != 0
            self.resetting.data[env_id], results.marks.data[row] = False, mark
            results.all_marks |= mark
        return 0


cdef inline uint8_t place_in_episode(Episodes episodes, Py_ssize_t env_id, uint8_t outcome) noexcept:
    cdef uint8_t new = 0 if outcome & RESTARTED else NEW
    if episodes.resets_same_step:
        return new | STEPPED | (FIRST if outcome & ENDED else 0)
    if not episodes.ended.data[env_id]:
        return new | STEPPED
    if episodes.resets_next_step:
        return AFTER_END | (NEW | FIRST if new else 0)
    # Stepped past its end, an environment goes on with the same episode, unless it is a replacement.
    return AFTER_END | STEPPED | new | (FIRST if new and episodes.restarted.data[env_id] else 0)


cdef cnp.ndarray flags(object given, Py_ssize_t count):
    if isinstance(given, dict):
        raise TypeError("this wrapper needs one flag for each row. Put spacecodec.pettingzoo.AgentsAsEnvs beneath it.")
    cdef cnp.ndarray array = cast(given if cnp.PyArray_Check(given) else to_numpy(given), BOOL)
    if array.ndim != 1 or array.shape[0] != count:
        raise ValueError(f"expected one flag for each of {count} environments, got shape {(<object>array).shape}")
    return array


cdef cnp.ndarray restarts_in(Results results, bint in_final_info):
    if isinstance(results.infos, list):
        return flags([bool(restart_in(info, in_final_info)) for info in results.infos], results.count)
    restarts = restart_in(results.infos, in_final_info)
    return np.zeros(results.count, bool) if restarts is None else flags(restarts, results.count)


cdef object restart_in(object infos, bint in_final_info):
    infos = infos.get("final_info") if in_final_info else infos
    return infos.get("restarted") if isinstance(infos, dict) else None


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
    return Steps(observations, *[pick_rows(part, rows, results.count) for part in parts])


cdef object pick_rows(object part, cnp.ndarray rows, Py_ssize_t count):
    """What is no batch, as an info that a wrapper has added need not be, stays whole."""
    if isinstance(part, dict):
        return {key: pick_rows(member, rows, count) for key, member in part.items()}
    if isinstance(part, list) and len(part) == count:
        return [part[row] for row in rows]
    return part[rows] if getattr(part, "shape", ())[:1] == (count,) else part
