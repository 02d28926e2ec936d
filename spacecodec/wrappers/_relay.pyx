"""The way of a step through one wrapper: actions go down through its methods, and results come up through them.

Where rows are taken out of a batch or put into one, a space gives only the nesting. An array keeps the dtype and shape
that it has, since a user's function may change those without declaring a new space.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from spacecodec._codec.leaves cimport ArrayLeaf, has_axes
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport Shape, one_axis
from spacecodec._codec.take cimport tree_of
from spacecodec._engine cimport (
    AFTER_END, ENDS_EPISODE, IS_FIRST, IS_TRANSITION, MISSED, RESTARTED, STARTS_EPISODE, STEPPED,
)
from spacecodec._wire.arrays cimport cast
from spacecodec.vector.base.stepping cimport Relay, kinds_of, new_steps

from collections.abc import Mapping
from copy import copy
from functools import partial

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._codec.messages import misfit, show, with_advice
from spacecodec._codec.take import map_rows
from spacecodec._wire.tensors import to_numpy
from spacecodec.errors import EncodeError
from spacecodec.vector.base.front_end import CommonMethods
from spacecodec.vector.base.layer import layers, obstacle
from spacecodec.vector.base.steps import pick_rows

cnp.import_array()

NO_ROWS = slice(0)
cdef cnp.dtype BOOL = np.dtype(np.bool_)
cdef uint8_t RESET = IS_FIRST | STARTS_EPISODE, STEP = IS_TRANSITION | STEPPED
cdef uint8_t EPISODE_BITS = STEPPED | ENDS_EPISODE | AFTER_END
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
    infos, and a whole batch with no mask, as ALE's own vector environment has it. Each goes on in the form it came in.
    """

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
    return "_final_obs" not in infos and not (cnp.PyArray_Check(finals) and cnp.PyArray_ISOBJECT(finals))


@cython.final
@cython.auto_pickle(True)
cdef class InferredKinds:
    """Supplies the kinds of rows from their flags and the mode, where no worker's can be taken as they are.

    That is over another library's vector environment or wrapper, and over a user's `step`, as those may return other
    rows than they got. `beneath` has the kinds of the rows that they got, with what flags cannot show, or is None.
    """

    cdef bytearray row_kinds
    cdef bytearray beneath
    cdef bint is_next_step, is_same_step

    def __init__(self, Py_ssize_t num_envs, mode, bytearray beneath):
        self.row_kinds, self.beneath = bytearray(beneath or num_envs), beneath
        self.is_next_step, self.is_same_step = mode is AutoresetMode.NEXT_STEP, mode is AutoresetMode.SAME_STEP

    cdef int note_resets(self, object rows) except -1:
        below = as_array(self.beneath or self.row_kinds)[rows]
        is_right = self.beneath is not None and below & (EPISODE_BITS | STARTS_EPISODE) == STARTS_EPISODE
        as_array(self.row_kinds)[rows] = np.where(is_right, below, RESET)
        return 0

    cdef int note_steps(self, Results results, bint may_have_resets) except -1:
        cdef cnp.ndarray last = kinds_of(self.row_kinds, results.env_ids), terminated, truncated
        cdef cnp.ndarray beneath = kinds_of(self.beneath or bytearray(results.num_envs), results.env_ids)
        cdef Py_ssize_t row
        cdef uint8_t kind, below
        if isinstance(results.terminations, dict):  # by agent, which says nothing of episodes
            as_array(self.row_kinds)[results.env_ids] = beneath
            return 0
        terminated, truncated = all_of(results.terminations, results.count), all_of(results.truncations, results.count)
        for row in range(results.count):
            kind, below = STEP, beneath.data[row]
            is_reset_below = below & (EPISODE_BITS | STARTS_EPISODE) == STARTS_EPISODE
            if last.data[row] & (ENDS_EPISODE | STARTS_EPISODE) == ENDS_EPISODE:
                kind = AFTER_END | (RESET if self.is_next_step else STEP)
            if terminated.data[row] or truncated.data[row]:
                kind |= ENDS_EPISODE | (RESET if self.is_same_step or is_reset_below else 0)
            if below & RESTARTED or is_reset_below and may_have_resets or not (below ^ kind) & EPISODE_BITS:
                kind = below
            self.row_kinds[id_at(results, row)] = kind
        return 0


cdef cnp.ndarray all_of(object given, Py_ssize_t count):
    """One flag for each row, where an environment may have several, as for a team of agents."""
    cdef cnp.ndarray array = given if cnp.PyArray_Check(given) else to_numpy(given)
    return flags(array if array.ndim < 2 else array.reshape(count, -1).all(1), count)


cdef inline object as_array(bytearray row_kinds):
    return np.frombuffer(row_kinds, np.uint8)


cdef int read_kinds(Results results, bytearray row_kinds) except -1:
    cdef Py_ssize_t row
    results.kinds, results.terminated = kinds_of(row_kinds, results.env_ids), flags(results.terminations, results.count)
    for row in range(results.count):
        if kind_at(results, row) & (RESTARTED | AFTER_END) == RESTARTED:  # which counts as its episode's last step
            results.kinds.data[row] |= STEPPED
        results.all_kinds |= kind_at(results, row)
    return 0


cdef cnp.ndarray flags(object given, Py_ssize_t count):
    if isinstance(given, dict):
        raise TypeError("this wrapper needs one flag for each row. Put spacecodec.pettingzoo.AgentsAsEnvs beneath it.")
    cdef cnp.ndarray array = cast(given if cnp.PyArray_Check(given) else to_numpy(given), BOOL)
    if array.ndim != 1 or array.shape[0] != count:
        raise ValueError(f"expected one flag for each of {count} environments, got shape {(<object>array).shape}")
    return array


@cython.final
@cython.auto_pickle(True)
cdef class WrapperRelay(Relay):
    """What a wrapper keeps between calls. `overridden` names the methods that it has, so that no other costs time."""

    # Where the kinds of rows come from.
    cdef object env
    cdef object source  # the nearest vector environment or wrapper of ours beneath, or None
    cdef tuple all_kinds  # the wrapper's `_row_kinds`, and then its `_inner_kinds`
    cdef InferredKinds inferred  # None where those of `source` serve as they are

    cdef public object given_space  # of the observations that the wrapper's methods get
    cdef readonly object env_ids  # of the rows that the running method got
    cdef readonly object new_rows  # an index of those that count as new observations, or None for all

    cdef object mask  # of the latest reset
    cdef set reachable  # names that nothing stands in the way of
    cdef bint has_actions, has_observations, has_rewards, has_infos, has_on_reset, has_on_step, has_update
    cdef bint has_finals
    cdef readonly bint follows_episodes

    def __init__(self, wrapper, overridden):
        env, mode = wrapper.env, wrapper.autoreset_mode
        Relay.__init__(self, env.num_envs)
        self.connect(wrapper)
        self.given_space, self.env_ids, self.reachable = env.single_observation_space, self.everyone, set()
        self.has_actions, self.has_observations = "actions" in overridden, "observations" in overridden
        self.has_rewards, self.has_infos = "rewards" in overridden, "infos" in overridden
        self.has_on_reset, self.has_on_step = "on_reset" in overridden, "on_step" in overridden
        self.has_update, self.has_finals = "_update" in overridden, mode is AutoresetMode.SAME_STEP
        self.follows_episodes = self.has_on_reset or self.has_on_step or self.has_update

    cdef int connect(self, object wrapper) except -1:
        """Share the kinds of the rows from beneath, unless something on the way may have changed those rows."""
        self.env, self.inferred, mode, num_envs = wrapper.env, None, wrapper.autoreset_mode, len(self.everyone)
        ours = [each for each in layers(self.env) if isinstance(each, CommonMethods) and each.num_envs == num_envs]
        self.source, self.all_kinds = (ours[0], (ours[0]._row_kinds, *ours[0]._inner_kinds)) if ours else (None, ())
        if self.source is not self.env or self.source.autoreset_mode is not mode or self.source._changes_steps():
            self.inferred = InferredKinds(num_envs, mode, self.all_kinds[0] if ours else None)
            self.all_kinds = (self.inferred.row_kinds, *self.all_kinds)
        wrapper._row_kinds, wrapper._inner_kinds = self.all_kinds[0], self.all_kinds[1:]
        return 0

    cdef bytearray row_kinds(self, object wrapper):
        """The wrapper's, even if it or one beneath it has been given another `env` since the last call."""
        is_stale = self.source is not None and self.source._row_kinds is not self.all_kinds[self.inferred is not None]
        if is_stale or wrapper.env is not self.env:
            self.connect(wrapper)
        return self.all_kinds[0]

    cpdef beneath(self, layer, str name):
        """The attribute `name` of what the wrapper wraps, unless using it would go round some wrapper."""
        if name != "step" and name not in self.reachable:
            if reason := obstacle(layer, name):
                raise AttributeError(reason)
            self.reachable.add(name)
        return getattr(layer.env, name)

    cpdef start_reset(self, method, seed, options):
        mask = None
        if isinstance(options, Mapping) and "reset_mask" in options:  # Gymnasium's classes take it out
            options, mask = dict(options), copy(options["reset_mask"])
        try:
            given = method(seed=seed, options=options)
        except KeyboardInterrupt:  # `reset_wait` may follow
            self.mask = mask
            raise
        self.mask = mask
        return given

    cpdef send_reset(self, method, cnp.ndarray env_ids, seed, options):
        method(env_ids, seed=seed, options=options)
        for kinds in self.all_kinds:
            as_array(kinds)[env_ids * len(kinds) // len(self.everyone)] &= <uint8_t>~MISSED

    cpdef pass_actions_down(self, layer, actions, cnp.ndarray env_ids):
        if self.follows_episodes:
            self.catch_up(layer, env_ids)
        try:
            return self.run(layer.actions, actions, env_ids, None) if self.has_actions else actions
        except EncodeError as error:
            raise with_advice(error, ACTIONS_ADVICE)

    cdef int catch_up(self, object layer, cnp.ndarray env_ids) except -1:
        """Before a step, receive any row that was missed, or else raise ResetNeeded. It may have ended an episode."""
        cdef const int64_t* ids = <int64_t*>env_ids.data
        cdef Py_ssize_t row, size, num_envs = self.everyone.shape[0]
        cdef bytearray kinds
        cdef list missed = []
        for kinds in self.all_kinds:
            size = num_envs // len(kinds)  # beneath AgentsAsEnvs, several rows are one environment's
            for row in range(env_ids.shape[0]):
                if 0 <= ids[row] < num_envs and (<char*>kinds)[ids[row] // size] & MISSED:
                    missed.append(ids[row])
        if not missed:
            return 0
        name, missed = type(layer).__name__, sorted(set(missed))
        if lost := sorted(set(missed).difference(getattr(layer.unwrapped, "pending_ids", ()))):
            raise ResetNeeded(f"Reset environments {lost}: an exception has lost their last result in a wrapper.")
        if reason := obstacle(layer, "recv"):
            raise ResetNeeded(f"Call `reset()`: {name} has not seen the results of the step that failed. {reason}")
        layer.recv(env_ids=missed)  # which the step would drop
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

    cdef int mark_missed(self, object rows, object error) except -1:
        as_array(self.all_kinds[0])[rows] |= <uint8_t>MISSED
        if isinstance(error, EncodeError):
            with_advice(error, OBSERVATIONS_ADVICE)
        return 0

    cpdef tuple pass_resets_up(self, layer, given):
        cdef Results results = results_of(given, self.everyone, self.everyone.shape[0])
        mask = None if self.mask is None else np.asarray(self.mask, bool)
        rows = slice(None) if mask is None else mask
        try:
            results.kinds, results.all_kinds = kinds_of(self.row_kinds(layer), self.everyone) & 0, RESET
            results.kinds[rows] = RESET
            if self.inferred is not None:
                self.inferred.note_resets(rows)
            if self.has_update:
                layer._update(results)
            self.begin_episodes(layer, results, 0)
            if self.has_infos:
                results.infos = self.run(layer.infos, results.infos, self.everyone, None)
            if self.has_observations:
                results.observations = self.run(layer.observations, results.observations, self.everyone, mask)
        except BaseException as error:
            self.mark_missed(rows, error)
            raise
        return results.observations, results.infos

    cpdef tuple pass_steps_up(self, layer, given, cnp.ndarray env_ids):
        cdef Results results
        try:
            results = results_of(given, env_ids, self.everyone.shape[0])
            row_kinds = self.row_kinds(layer)
            if self.inferred is not None:
                self.inferred.note_steps(results, env_ids is not self.everyone)
            if self.follows_episodes:
                read_kinds(results, row_kinds)
            self.run_hooks(layer, results)
        except BaseException as error:
            self.mark_missed(env_ids, error)
            raise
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
            results.rewards = self.run(layer.rewards, results.rewards, results.env_ids, None)
        if self.has_infos:
            results.infos = self.run(layer.infos, results.infos, results.env_ids, None)
        cdef bint transforms_finals = self.has_observations and rows is not None
        if transforms_finals and self.has_on_reset:
            finals = self.run(layer.observations, finals, results.env_ids[rows], NO_ROWS)
        self.begin_episodes(layer, results, ENDS_EPISODE)
        if self.has_observations:
            results.observations = self.run(layer.observations, results.observations, results.env_ids, None)
        if transforms_finals and not self.has_on_reset:  # now that the others have entered any statistics
            finals = self.run(layer.observations, finals, results.env_ids[rows], NO_ROWS)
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
        if len(rows):
            observations = results.pick(self.given_space, results.observations, rows)
            layer.on_step(steps_at(results, rows, observations, results.infos, results.kinds[rows]))
        if final_rows is not None:
            kinds = results.kinds[final_rows] & <uint8_t>~IS_FIRST
            layer.on_step(steps_at(results, final_rows, finals, as_at_the_end(results.infos), kinds))
        return 0


cdef object as_at_the_end(object infos):
    if isinstance(infos, list):
        return [as_at_the_end(info) for info in infos]
    return {**infos, **infos["final_info"]} if isinstance(infos.get("final_info"), dict) else infos


cdef object steps_at(Results results, cnp.ndarray rows, object observations, object infos, cnp.ndarray kinds):
    parts = results.rewards, results.terminations, results.truncations, infos, results.env_ids
    return new_steps((observations, *[pick_rows(part, rows, results.count) for part in parts]), kinds)
