"""The way of a step through one wrapper: actions go down through its methods, and results come up through them.

Where rows are taken out of a batch or put into one, a space gives only the nesting. An array keeps the dtype and shape
that it has, since those of a user's function or of another library need not be its space's.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t
from libc.string cimport memcmp

from spacecodec._codec.leaves cimport ArrayLeaf, has_axes
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport Shape, one_axis
from spacecodec._codec.take cimport tree_of, unstack
from spacecodec._engine cimport (
    AFTER_END, ENDS_EPISODE, IS_FIRST, IS_TRANSITION, RESTARTED, STARTS_EPISODE, STEPPED, UNOBSERVED,
)
from spacecodec._wire.arrays cimport cast
from spacecodec.vector.base.stepping cimport Relay, kinds_of, new_steps
from spacecodec.wrappers._tracker cimport RowTracker, flags, mask_for

from collections.abc import Mapping
from copy import copy
from functools import partial

import numpy as np
from gymnasium.vector import AutoresetMode

from spacecodec._codec.messages import misfit, show, with_advice
from spacecodec._codec.take import map_rows
from spacecodec._wire.tensors import is_tensor, is_torch, to_numpy
from spacecodec.errors import EncodeError
from spacecodec.vector.base.front_end import CommonMethods
from spacecodec.vector.base.layer import layers, obstacle
from spacecodec.vector.base.partial_resets import why_no_partial_resets
from spacecodec.vector.base.steps import pick_rows
from spacecodec.wrappers._shapes import check_actions, check_observations, check_rewards, fits, fits_actions

cnp.import_array()

cdef cnp.dtype FLOAT64 = np.dtype(np.float64)
cdef str ACTIONS_ADVICE = "Give the wrapper a batch of actions that fits its `action_space`"
cdef str OBSERVATIONS_ADVICE = "A wrapper that changes the form of observations must set `single_observation_space`"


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


def with_rows(rows, batch, others):
    """A copy of the array `batch`, in which `rows` are those of `others`."""
    batch = np.array(batch)
    batch[rows] = others
    return batch


cdef cnp.ndarray as_array_batch(ArrayLeaf leaf, object batch):
    """A leaf's batch as an array of numbers, in any dtype, with one leading axis and then the leaf's own."""
    cdef cnp.ndarray array = leaf.numbers_of(batch)
    cdef Shape shape
    if array.ndim == 0:
        raise misfit(leaf.path, f"a batch of values of shape {leaf.shape}", show(batch), "Give it a leading axis")
    if array.ndim == leaf.ndim + 1 and has_axes(array, 1, leaf.dims, leaf.ndim):
        return array
    return leaf.reshape_batch(array, one_axis(&shape, array.shape[0]))


cdef Results results_of(object given, cnp.ndarray env_ids, Py_ssize_t num_envs):
    """`given` is what `reset` or `step` returned. `env_ids` are int64 and contiguous."""
    cdef Results results = Results.__new__(Results)
    if len(given) == 2:
        results.observations, results.infos = given
    else:
        results.observations, results.rewards, results.terminations, results.truncations, results.infos = given
        if results.rewards is None:
            raise TypeError("a step gave None for its rewards")
    results.env_ids, results.count, results.num_envs = env_ids, env_ids.shape[0], num_envs
    return results


@cython.final
cdef class Results:
    """A wrapper replaces its parts, and never changes one in place. A reset has None for rewards and flags.

    Final observations come in three forms: Gymnasium's array of objects with its mask, an entry in each of a list of
    infos, and a whole batch, as ALE's own vector environment has it. Each goes on in the form it came in.
    """

    def of_agent(self, agent):
        """The kinds, rewards and terminations of one agent. A reward for the whole team is each one's."""
        cdef Results own = results_of((None, None), self.env_ids, self.num_envs)
        own.kinds = self.agent_kinds[agent]
        own.all_kinds = np.bitwise_or.reduce(own.kinds)
        if self.rewards is not None:
            own.rewards = self.rewards[agent] if isinstance(self.rewards, dict) else self.rewards
            own.terminated = flags(self.terminations[agent], self.count)
        return own

    cdef cnp.ndarray rows_with(self, uint8_t among, uint8_t kind):
        """The rows that have, of the bits `among`, exactly `kind`."""
        return np.flatnonzero(self.kinds & among == kind)

    cdef object pick(self, object space, object batch, cnp.ndarray rows):
        return map_rows(tree_of(space), partial(pick_rows, rows=rows, count=self.count), batch)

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
            return self.pick(space, finals, rows)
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
            finals = map_rows(tree_of(space), partial(with_rows, rows), self.observations, finals)
            self.infos = {**self.infos, "final_obs": finals}
        else:
            objects = np.empty(self.count, object)
            for row, final in zip(rows.tolist(), unstack(tree_of(space), finals, len(rows))):
                objects[row] = final
            self.infos = {**self.infos, "final_obs": objects}
        return 0


cdef inline bint has_whole_batch(object infos) except -1:
    finals = infos["final_obs"]
    if "_final_obs" in infos:
        return isinstance(finals, (dict, tuple))
    return not (cnp.PyArray_Check(finals) and cnp.PyArray_ISOBJECT(finals))


cdef int read_kinds(Results results, bytearray row_kinds) except -1:
    cdef Py_ssize_t row
    results.kinds = kinds_of(row_kinds, results.env_ids)
    for row in range(results.count):
        if kind_at(results, row) & (RESTARTED | AFTER_END) == RESTARTED:  # which `on_step` gets as its episode's end
            results.kinds.data[row] |= STEPPED
        results.all_kinds |= kind_at(results, row)
    return 0


cdef int read_agent_kinds(Results results, list agents, bytearray kinds) except -1:
    own = np.frombuffer(kinds, np.uint8).reshape(-1, len(agents))[results.env_ids].T * (results.kinds != 0)
    results.agent_kinds = dict(zip(agents, own.copy()))
    return 0


@cython.final
@cython.auto_pickle(True)
cdef class WrapperRelay(Relay):
    """What a wrapper keeps between calls. `overridden` names the methods that it has, so that no other costs time."""

    cdef RowTracker tracker
    cdef public object given_space  # of the observations that the wrapper's methods get
    cdef public object listener  # which is told of steps and resets just before they go down, or None
    cdef readonly list agents  # if results come by agent, or None
    cdef readonly object env_ids  # of the rows that the running method got
    cdef object repeated  # a mask of those that it has had before, or True or False for all; None outside a step

    cdef object mask  # of the latest reset
    cdef set reachable  # names that nothing stands in the way of
    cdef bint has_actions, has_observations, has_rewards, has_on_reset, has_on_step, has_update
    cdef public bint has_infos
    cdef bint has_finals, has_checked_actions, has_checked_observations, has_checked_rewards, has_checked_mask
    cdef readonly bint follows_episodes

    def __init__(self, wrapper, overridden):
        env, mode = wrapper.env, wrapper.autoreset_mode
        Relay.__init__(self, env.num_envs)
        self.tracker = RowTracker(wrapper)
        are_unchanged = all([isinstance(own, CommonMethods) and not own._changes_steps() for own in layers(env)])
        if self.tracker.by_agent and are_unchanged:
            self.agents = self.tracker.by_agent[0]
        self.given_space, self.env_ids, self.reachable = env.single_observation_space, self.everyone, set()
        self.has_actions, self.has_observations = "actions" in overridden, "observations" in overridden
        self.has_rewards, self.has_infos = "rewards" in overridden, "infos" in overridden
        self.has_on_reset, self.has_on_step = "on_reset" in overridden, "on_step" in overridden
        self.has_update, self.has_finals = "_update" in overridden, mode is AutoresetMode.SAME_STEP
        self.follows_episodes = self.has_on_reset or self.has_on_step or self.has_update

    @property
    def old_rows(self):
        """Those of the running method's rows that have no new observation: True for all, or as `rows_where` has it."""
        if self.repeated is None or self.repeated is True:
            return self.repeated
        rows = self.tracker.rows_where(self.env_ids, UNOBSERVED, True)
        if self.repeated is False:
            return rows
        if isinstance(rows, dict):
            return {key: self.repeated if mask is None else self.repeated | mask for key, mask in rows.items()}
        return self.repeated if rows is None else self.repeated | rows

    cpdef beneath(self, layer, str name):
        """The attribute `name` of what the wrapper wraps, unless using it would go round some wrapper."""
        if name != "step" and name not in self.reachable:
            if reason := obstacle(layer, name):
                raise AttributeError(reason)
            self.reachable.add(name)
        if self.tracker.source is None and name in ("step", "step_async", "step_wait", "reset_wait"):
            return partial(self.tracker.watch, getattr(layer.env, name))
        return getattr(layer.env, name)

    cpdef start_reset(self, method, seed, options):
        mask = None
        if isinstance(options, Mapping) and "reset_mask" in options:  # Gymnasium's classes take it out
            options, mask = dict(options), copy(options["reset_mask"])
            if not self.has_checked_mask and not np.all(mask):
                if reason := why_no_partial_resets(self.tracker.env):
                    raise ValueError(reason)
                self.has_checked_mask = True
        self.tracker.begin()
        self.tracker.resets_unseen = False
        rows = slice(None) if mask is None else slice(0)  # a mask of another shape will be refused
        if np.shape(mask) == (len(self.everyone),):
            rows = np.asarray(mask, bool)
        self.announce_resets(self.everyone[rows])
        try:
            given = method(seed=seed, options=options)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):  # `reset_wait` may follow
                self.mask = mask
            self.tracker.note_failure(error, rows)
            raise
        self.mask = mask
        return given

    cpdef send_reset(self, method, cnp.ndarray env_ids, seed, options):
        self.announce_resets(env_ids)
        Relay.send_reset(self, method, env_ids, seed, options)

    cdef int announce_resets(self, cnp.ndarray env_ids) except -1:
        if self.listener is not None:
            self.listener.before_resets(env_ids)
        return 0

    cdef int prepare_step(self, layer, actions, cnp.ndarray env_ids) except -1:
        if self.follows_episodes:
            self.tracker.catch_up(layer, actions, env_ids)
        if self.listener is not None:
            self.listener.before_steps(actions, env_ids)
        return 0

    cpdef pass_actions_down(self, layer, actions, cnp.ndarray env_ids):
        if not self.has_actions:
            return actions
        is_due = not self.has_checked_actions and fits_actions(layer, actions, len(env_ids))
        try:
            actions = self.run(layer.actions, actions, env_ids, None)
        except EncodeError as error:
            raise with_advice(error, ACTIONS_ADVICE)
        if is_due:
            check_actions(layer, actions, len(env_ids))
        self.has_checked_actions = True
        return actions

    cdef object run(self, object method, object batch, object env_ids, object repeated):
        self.env_ids, self.repeated = env_ids, repeated
        try:
            result = method(batch)
        finally:
            self.env_ids, self.repeated = self.everyone, None
        if result is None and batch is not None:
            raise TypeError(f"`{getattr(method, '__qualname__', method)}` gave None, where it must return the batch")
        return result

    cdef object transform_observations(self, object layer, object batch, cnp.ndarray env_ids, object repeated):
        """The first result must fit the wrapper's space, unless what it was given did not fit the one beneath."""
        if self.has_checked_observations or not env_ids.shape[0]:
            return self.run(layer.observations, batch, env_ids, repeated)
        is_due = fits(self.given_space, batch, len(env_ids))
        batch = self.run(layer.observations, batch, env_ids, repeated)
        if is_due:
            check_observations(layer, batch, len(env_ids))
        self.has_checked_observations = True
        return batch

    cdef object transform_rewards(self, object layer, Results results):
        """The 0 of a row that is no transition is no reward, and stays."""
        idle = self.tracker.rows_where(results.env_ids, IS_TRANSITION, False)
        if idle is not None:
            idle = zeros_among(idle, results.rewards)
        rewards = self.run(layer.rewards, results.rewards, results.env_ids, None)
        if not self.has_checked_rewards:
            check_rewards(layer, rewards, results.count)
            self.has_checked_rewards = True
        return rewards if idle is None else with_zeros(idle, rewards)

    cpdef tuple pass_resets_up(self, layer, given):
        mask = None if self.mask is None else np.asarray(self.mask, bool)
        rows = slice(None) if mask is None else mask
        self.tracker.note_arrival(layer, self.everyone[rows])
        cdef Results results = results_of(given, self.everyone, self.everyone.shape[0])
        results.kinds, results.all_kinds = np.zeros(results.count, np.uint8), IS_FIRST | STARTS_EPISODE
        results.kinds[rows] = results.all_kinds
        if self.tracker.inferred is not None:
            self.tracker.inferred.note_resets(rows)
        if self.agents is not None:
            read_agent_kinds(results, self.agents, self.tracker.by_agent[1])
        repeated = False if mask is None else ~mask
        try:
            if self.has_update:
                layer._update(results)
            self.begin_episodes(layer, results, 0)
            if self.has_infos:
                results.infos = self.run(layer.infos, results.infos, self.everyone, repeated)
            if self.has_observations:
                results.observations = self.transform_observations(layer, results.observations, self.everyone, repeated)
        except EncodeError as error:
            raise with_advice(error, OBSERVATIONS_ADVICE)
        self.tracker.note_seen(self.everyone[rows])
        return results.observations, results.infos

    cpdef tuple pass_steps_up(self, layer, given, cnp.ndarray env_ids):
        self.tracker.note_arrival(layer, env_ids)
        cdef Results results = results_of(given, env_ids, self.everyone.shape[0])
        if self.tracker.inferred is not None:
            self.tracker.inferred.note_steps(
                env_ids, results.terminations, results.truncations, env_ids is not self.everyone)
        if self.follows_episodes:
            read_kinds(results, self.tracker.kinds)
            if self.agents is None:
                results.terminated = flags(results.terminations, results.count)
            else:
                read_agent_kinds(results, self.agents, self.tracker.by_agent[1])
        try:
            self.run_hooks(layer, results)
        except EncodeError as error:
            raise with_advice(error, OBSERVATIONS_ADVICE)
        if self.follows_episodes:
            self.tracker.note_seen(env_ids)
        return results.observations, results.rewards, results.terminations, results.truncations, results.infos

    cdef int run_hooks(self, object layer, Results results) except -1:
        """Each part is transformed while the wrapper's state is that of the part's own episode."""
        if self.has_update:
            layer._update(results)
        rows = finals = None
        if self.has_finals and (self.has_observations or self.has_on_step):
            rows = results.final_rows()
            finals = None if rows is None else results.read_finals(self.given_space, rows)
        if self.has_on_step and results.all_kinds & STEPPED:
            self.report_steps(layer, results, rows, finals)
        self.begin_episodes(layer, results, 0)
        if self.has_rewards:
            results.rewards = self.transform_rewards(layer, results)
        if self.has_infos:
            results.infos = self.run(layer.infos, results.infos, results.env_ids, False)
        cdef bint transforms_finals = self.has_observations and rows is not None
        if transforms_finals and self.has_on_reset:
            finals = self.transform_observations(layer, finals, results.env_ids[rows], True)
        self.begin_episodes(layer, results, ENDS_EPISODE)
        if self.has_observations:
            results.observations = self.transform_observations(layer, results.observations, results.env_ids, False)
        if transforms_finals and not self.has_on_reset:  # now that the others have entered any statistics
            finals = self.transform_observations(layer, finals, results.env_ids[rows], True)
        return results.write_finals(layer.single_observation_space, rows, finals) if transforms_finals else 0

    cdef int begin_episodes(self, object layer, Results results, uint8_t ends) except -1:
        """Call `on_reset` for the first rows of episodes: those that also end one, or those that do not."""
        cdef uint8_t starts = STARTS_EPISODE
        if self.has_on_reset and results.all_kinds & starts:
            if len(rows := results.rows_with(starts | ENDS_EPISODE, starts | ends)):
                layer.on_reset(results.pick(self.given_space, results.observations, rows), results.env_ids[rows])
        return 0

    cdef int report_steps(self, object layer, Results results, object final_rows, object finals) except -1:
        """Call `on_step`. The rows with a final observation go apart, with that and with their final info."""
        rows = results.rows_with(STEPPED | (0 if final_rows is None else ENDS_EPISODE), STEPPED)
        if results.all_kinds & UNOBSERVED:  # an absent agent's blank row is no step, unless it has a reward
            is_blank = results.kinds & <uint8_t>(UNOBSERVED | IS_TRANSITION | ENDS_EPISODE) == <uint8_t>UNOBSERVED
            rows = rows[~zeros_among(is_blank, results.rewards)[rows]]
        if len(rows):
            observations = results.pick(self.given_space, results.observations, rows)
            layer.on_step(steps_at(results, rows, observations, results.infos, results.kinds[rows]))
        if final_rows is not None:
            kinds = results.kinds[final_rows] & <uint8_t>~IS_FIRST
            layer.on_step(steps_at(results, final_rows, finals, as_at_the_end(results.infos), kinds))
        return 0


cdef object zeros_among(object rows, object rewards):
    """The mask of those `rows` whose reward is 0, or None. An agent that has not acted may still be given one."""
    if isinstance(rows, dict):
        by_agent = rewards if isinstance(rewards, dict) else dict.fromkeys(rows, rewards)
        return {key: zeros_among(mask, by_agent[key]) if key in by_agent else mask for key, mask in rows.items()}
    if rows is None or isinstance(rewards, dict):
        return rows
    cdef cnp.ndarray numbers = cast(rewards if cnp.PyArray_Check(rewards) else to_numpy(rewards), FLOAT64)
    if numbers.ndim == 0 or numbers.shape[0] != len(rows):
        return None
    cdef cnp.ndarray mask = cnp.PyArray_NewCopy(rows, cnp.NPY_CORDER)
    cdef Py_ssize_t row, width = cnp.PyArray_SIZE(numbers) // numbers.shape[0]
    for row in range(mask.shape[0]):
        for number in (<double*>numbers.data)[row * width:(row + mask.data[row]) * width]:
            mask.data[row] &= number == 0
    return mask


cdef object with_zeros(object rows, object rewards):
    """`rewards`, or a copy of the same type in which `rows` are 0."""
    if isinstance(rewards, dict):
        return {key: with_zeros(mask_for(rows, key), batch) for key, batch in rewards.items()}
    cdef cnp.ndarray mask = mask_for(rows, None), zeros = zeros_among(mask, rewards)
    if zeros is None or memcmp(mask.data, zeros.data, mask.shape[0]) == 0:
        return rewards
    if is_tensor(rewards) and not is_torch(rewards):
        return rewards.at[mask].set(0)
    rewards = rewards.clone() if is_torch(rewards) else np.array(rewards)
    rewards[mask] = 0
    return rewards


cdef object as_at_the_end(object infos):
    if isinstance(infos, list):
        return [as_at_the_end(info) for info in infos]
    return {**infos, **infos["final_info"]} if isinstance(infos.get("final_info"), dict) else infos


cdef object steps_at(Results results, cnp.ndarray rows, object observations, object infos, cnp.ndarray kinds):
    parts = results.rewards, results.terminations, results.truncations, infos, results.env_ids
    return new_steps((observations, *[pick_rows(part, rows, results.count) for part in parts]), kinds)
