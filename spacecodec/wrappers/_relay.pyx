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
from spacecodec._engine cimport RowKind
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
from spacecodec.vector.base.front_end import Interface
from spacecodec.vector.base.layer import layers, obstacle
from spacecodec.vector.base.steps import pick_rows

cnp.import_array()

NO_ROWS = slice(0)
cdef cnp.dtype BOOL = np.dtype(np.bool_)
cdef uint8_t RESET = RowKind.IS_FIRST | RowKind.STARTS_EPISODE, STEP = RowKind.IS_TRANSITION | RowKind.STEPPED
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
    """Supplies the kinds of rows that another library's vector environment does not, from its flags and its mode."""

    cdef bytearray row_kinds
    cdef object mode

    def __init__(self, bytearray row_kinds, mode):
        self.row_kinds, self.mode = row_kinds, mode

    cdef int note_steps(self, Results results) except -1:
        ends = np.logical_or(to_numpy(results.terminations), to_numpy(results.truncations))
        cdef cnp.ndarray ended = flags(ends if ends.ndim < 2 else ends.reshape(len(ends), -1).all(1), results.count)
        cdef cnp.ndarray last = kinds_of(self.row_kinds, results.env_ids)
        cdef bint is_next_step = self.mode is AutoresetMode.NEXT_STEP
        cdef bint is_same_step = self.mode is AutoresetMode.SAME_STEP
        cdef Py_ssize_t row
        cdef uint8_t kind
        for row in range(results.count):
            kind = STEP
            if last.data[row] & RowKind.ENDS_EPISODE and not is_same_step:
                kind = RowKind.AFTER_END | (RESET if is_next_step else STEP)
            if ended.data[row]:
                kind |= RowKind.ENDS_EPISODE | (RESET if is_same_step else 0)
            self.row_kinds[id_at(results, row)] = kind
        return 0


cdef int read_kinds(Results results, bytearray row_kinds) except -1:
    """Whether a row ends an episode is for its flags to say, as a wrapper beneath may have changed those."""
    cdef cnp.ndarray truncated = flags(results.truncations, results.count)
    cdef uint8_t kind, between_episodes = RowKind.RESTARTED | RowKind.AFTER_END
    cdef Py_ssize_t row
    results.kinds, results.terminated = kinds_of(row_kinds, results.env_ids), flags(results.terminations, results.count)
    for row in range(results.count):
        kind = kind_at(results, row) & ~RowKind.ENDS_EPISODE
        if results.terminated.data[row] or truncated.data[row]:  # a restart counts as its episode's last step
            kind |= RowKind.ENDS_EPISODE | (0 if kind & between_episodes == between_episodes else RowKind.STEPPED)
        results.kinds.data[row], results.all_kinds = kind, results.all_kinds | kind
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

    cdef readonly bytearray row_kinds  # by environment, and shared with the layer beneath that supplies them
    cdef InferredKinds inferred  # None unless there is no such layer
    cdef public object given_space  # of the observations that the wrapper's methods get
    cdef readonly object env_ids  # of the rows that the running method got
    cdef readonly object new_rows  # an index of those that count as new observations, or None for all

    cdef object mask  # of the latest reset
    cdef set reachable  # names that nothing stands in the way of
    cdef bint has_actions, has_observations, has_rewards, has_infos, has_on_reset, has_on_step, has_update
    cdef bint has_finals
    cdef readonly bint follows_episodes

    def __init__(self, env, mode, overridden):
        Relay.__init__(self, env.num_envs)
        for layer in layers(env):  # one of another library's may have changed the mode, or the rows
            if isinstance(layer, Interface) and layer.autoreset_mode is mode and layer.num_envs == env.num_envs:
                self.row_kinds = layer._row_kinds
                break
        else:
            self.row_kinds = bytearray(env.num_envs)
            self.inferred = InferredKinds(self.row_kinds, mode)
        self.given_space, self.env_ids, self.reachable = env.single_observation_space, self.everyone, set()
        self.has_actions, self.has_observations = "actions" in overridden, "observations" in overridden
        self.has_rewards, self.has_infos = "rewards" in overridden, "infos" in overridden
        self.has_on_reset, self.has_on_step = "on_reset" in overridden, "on_step" in overridden
        self.has_update, self.has_finals = "_update" in overridden, mode is AutoresetMode.SAME_STEP
        self.follows_episodes = self.has_on_reset or self.has_on_step or self.has_update

    cpdef inner(self, layer, str name):
        """Unless that would go round some wrapper."""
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
        if self.inferred is not None:
            raise AttributeError("`send_reset` cannot be used, as the rows from beneath do not say which are resets.")
        method(env_ids, seed=seed, options=options)
        self.column()[env_ids] &= <uint8_t>~RowKind.MISSED

    cpdef actions(self, layer, actions, cnp.ndarray env_ids):
        if self.follows_episodes:
            self.catch_up(layer, env_ids)
        try:
            return self.run(layer.actions, actions, env_ids, None) if self.has_actions else actions
        except EncodeError as error:
            raise with_advice(error, ACTIONS_ADVICE)

    cdef int catch_up(self, object layer, cnp.ndarray env_ids) except -1:
        """Before a step, take in or refuse to do without any row that was missed. It may have ended an episode."""
        cdef const int64_t* ids = <int64_t*>env_ids.data
        cdef Py_ssize_t row, size = len(self.row_kinds)
        cdef uint8_t kinds = 0
        for row in range(env_ids.shape[0]):
            kinds |= (<char*>self.row_kinds)[ids[row]] if 0 <= ids[row] < size else 0
        if not kinds & RowKind.MISSED:
            return 0
        missed = [env_id for env_id in env_ids.tolist() if self.row_kinds[env_id] & RowKind.MISSED]
        name = type(layer).__name__
        if lost := sorted(set(missed).difference(getattr(layer.unwrapped, "pending_ids", ()))):
            raise ResetNeeded(f"Reset environments {lost}: an exception has kept their last result from {name}.")
        if reason := obstacle(layer, "recv"):
            raise ResetNeeded(f"Call `reset()`: {name} has not seen the results of the step that failed. {reason}")
        layer.recv(env_ids=sorted(missed))  # which the step would drop
        return 0

    cdef object column(self):
        return np.frombuffer(self.row_kinds, np.uint8)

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
        self.column()[rows] |= <uint8_t>RowKind.MISSED
        if isinstance(error, EncodeError):
            with_advice(error, OBSERVATIONS_ADVICE)
        return 0

    cpdef tuple resets(self, layer, given):
        cdef Results results = results_of(given, self.everyone, self.everyone.shape[0])
        mask = None if self.mask is None else np.asarray(self.mask, bool)
        rows = slice(None) if mask is None else mask
        try:
            results.kinds, results.all_kinds = np.zeros(results.count, np.uint8), RESET
            results.kinds[rows] = RESET
            if self.inferred is not None:
                self.column()[rows] = RESET
            if self.has_update:
                layer._update(results)
            self.begin_episodes(layer, results, 0)
            if self.has_infos:
                results.infos = self.run(layer.infos, results.infos, self.everyone, None)
            if self.has_observations:
                results.observations = self.run(layer.observations, results.observations, self.everyone, mask)
        except BaseException as error:
            self.note_loss(rows, error)
            raise
        return results.observations, results.infos

    cpdef tuple steps(self, layer, given, cnp.ndarray env_ids):
        cdef Results results
        try:
            results = results_of(given, env_ids, self.everyone.shape[0])
            if self.inferred is not None:
                self.inferred.note_steps(results)
            self.pass_up(layer, results)
        except BaseException as error:
            self.note_loss(env_ids, error)
            raise
        return results.observations, results.rewards, results.terminations, results.truncations, results.infos

    cdef int pass_up(self, object layer, Results results) except -1:
        """Each part is transformed while the wrapper's state is that of the part's own episode."""
        if self.follows_episodes:
            read_kinds(results, self.row_kinds)
        if self.has_update:
            layer._update(results)
        rows = finals = None
        if self.has_finals and (self.has_observations or self.has_on_step):
            rows = results.final_rows()
            finals = None if rows is None else results.read_finals(self.given_space, rows)
        if self.has_on_step and results.all_kinds & RowKind.STEPPED:
            self.report_steps(layer, results, rows, finals)
        self.begin_episodes(layer, results, 0)
        if self.has_rewards:
            results.rewards = self.run(layer.rewards, results.rewards, results.env_ids, None)
        if self.has_infos:
            results.infos = self.run(layer.infos, results.infos, results.env_ids, None)
        cdef bint transforms_finals = self.has_observations and rows is not None
        if transforms_finals and self.has_on_reset:
            finals = self.run(layer.observations, finals, results.env_ids[rows], NO_ROWS)
        self.begin_episodes(layer, results, RowKind.ENDS_EPISODE)
        if self.has_observations:
            results.observations = self.run(layer.observations, results.observations, results.env_ids, None)
        if transforms_finals and not self.has_on_reset:  # now that the others have entered any statistics
            finals = self.run(layer.observations, finals, results.env_ids[rows], NO_ROWS)
        return results.write_finals(layer.single_observation_space, rows, finals) if transforms_finals else 0

    cdef int begin_episodes(self, object layer, Results results, uint8_t ends) except -1:
        """Call `on_reset` for the first rows of episodes: those that also end one, or those that do not."""
        cdef uint8_t starts = RowKind.STARTS_EPISODE
        if self.has_on_reset and results.all_kinds & starts:
            if len(rows := results.rows_with(starts | RowKind.ENDS_EPISODE, starts | ends)):
                layer.on_reset(results.pick(self.given_space, results.observations, rows), results.env_ids[rows])
        return 0

    cdef int report_steps(self, object layer, Results results, object final_rows, object finals) except -1:
        """Call `on_step`. The rows with a final observation go apart, with that and with their final info."""
        rows = results.rows_with(RowKind.STEPPED | (0 if final_rows is None else RowKind.ENDS_EPISODE), RowKind.STEPPED)
        if len(rows):
            observations = results.pick(self.given_space, results.observations, rows)
            layer.on_step(steps_at(results, rows, observations, results.infos, results.kinds[rows]))
        if final_rows is not None:
            kinds = results.kinds[final_rows] & <uint8_t>~RowKind.IS_FIRST
            layer.on_step(steps_at(results, final_rows, finals, as_at_the_end(results.infos), kinds))
        return 0


cdef object as_at_the_end(object infos):
    if isinstance(infos, list):
        return [as_at_the_end(info) for info in infos]
    return {**infos, **infos["final_info"]} if isinstance(infos.get("final_info"), dict) else infos


cdef object steps_at(Results results, cnp.ndarray rows, object observations, object infos, cnp.ndarray kinds):
    parts = results.rewards, results.terminations, results.truncations, infos, results.env_ids
    return new_steps((observations, *[pick_rows(part, rows, results.count) for part in parts]), kinds)
