"""Results as dicts by agent, and from those, batches with a row for each agent. This runs in the parent."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from spacecodec._codec.node cimport LeafNode, Tree, has_members
from spacecodec._codec.ragged cimport CustomLeaf, writable_blank
from spacecodec._codec.take cimport take_values
from spacecodec._engine cimport (
    ENDS_EPISODE, IS_FIRST, IS_TRANSITION, STARTS_EPISODE, UNOBSERVED, Rows, refuse_one_action,
)
from spacecodec._wire.arrays cimport new_array
from spacecodec.pettingzoo._layout cimport (
    ACTED, ACTING, FLAG_ROWS, OBSERVED, PRESENT, ROSTER_ROWS, SHOWN_FLAGS, TERMINATED, TRUNCATED,
)

from copy import deepcopy
from functools import partial

import numpy as np

from spacecodec._codec.messages import misfit, show
from spacecodec._codec.take import map_rows
from spacecodec._engine import common_dtype, merge
from spacecodec._wire.tensors import is_tensor
from spacecodec.vector.base.steps import pick_rows

cnp.import_array()

cdef tuple UNBATCHED = ("final_obs",)
cdef str ADVICE = "Pass one action for each agent of each environment"


@cython.final
cdef class ParallelCollector:
    """`trees` are those of the agents' observations. `states` is that of the states, or None if they are not wanted.

    An agent that leaves early keeps its last observation until the episode ends, since a value is bootstrapped from it.
    """

    cdef list agents
    cdef list trees
    cdef list left_with  # by environment and agent, that observation or None
    cdef Tree states
    cdef bint reuses_batches

    # For AgentsAsEnvs, by environment and agent: the two flags that it shows for the last step, and the RowKind.
    cdef readonly cnp.ndarray agent_flags
    cdef readonly bytearray agent_kinds
    cdef readonly cnp.ndarray own_flags  # those of an agent that has just left, which it shows only at the end
    cdef public bint repeats_last  # in the row that ends an episode, where it shows every agent's flags
    cdef public list masks  # unless it is None, each agent's latest "action_mask", out of the wrappers' reach

    def __init__(self, dict trees, Py_ssize_t num_envs, Tree states, bint copy):
        agents = self.agents = list(trees)
        self.trees, self.left_with = list(trees.values()), [None] * (num_envs * len(agents))
        self.states, self.reuses_batches = states, not copy
        self.agent_flags = np.zeros((num_envs, 2, len(agents)), bool)
        self.agent_kinds = bytearray(num_envs * len(agents))
        self.own_flags = np.zeros((num_envs, len(agents), 2), bool)

    def steps(self, Rows rows not None):
        rewards, flags, done = rows.outcomes()
        finals = rows.final_observations()
        observations, infos = self.observations_and_infos(rows, flags, finals)
        infos["done"] = done
        if finals:
            self.add_finals(infos, finals, len(done))
        terminations, truncations = self.by_agent(flags, TERMINATED), self.by_agent(flags, TRUNCATED)
        return observations, self.by_agent(rewards, 0), terminations, truncations, infos

    def resets(self, Rows rows not None):
        return self.observations_and_infos(rows, rows.outcomes()[1], [])

    cdef tuple observations_and_infos(self, Rows rows, cnp.ndarray flags, list finals):
        observations, infos = rows.observations(), rows.infos(UNBATCHED)
        roster = observations.pop("present")
        self.note_agents(rows, flags, roster, observations, dict(finals))
        self.add_agents(infos, len(roster))
        if self.masks is not None:
            self.masks = [np.array(observations[agent]["action_mask"]) for agent in self.agents]
        infos["present"], infos["acting"] = self.by_agent(roster, PRESENT), self.by_agent(roster, ACTING)
        infos["done"] = cnp.PyArray_NewCopy(observations.pop("done"), cnp.NPY_CORDER)
        if self.states is not None:
            states = self.stacked(observations.pop("state"))
            infos["state"] = deepcopy(states) if self.reuses_batches else states
        return observations, infos

    cdef int note_agents(self, Rows rows, cnp.ndarray flags, cnp.ndarray roster, observations, finals) except -1:
        """A row is a transition if its agent has acted, and a first if the agent's next action begins a run of them."""
        cdef cnp.ndarray env_ids = rows.env_ids()
        cdef Py_ssize_t row, i, env_id, slot, count = len(self.agents)
        cdef uint8_t kind, own
        for row, kind in enumerate(rows.kinds()):
            if kind:
                env_id, has_acted = (<int64_t*>env_ids.data)[row], flags.data + (FLAG_ROWS * row + ACTED) * count
                given = flags.data + (FLAG_ROWS * row + TERMINATED) * count
                shown = flags.data + (FLAG_ROWS * row + SHOWN_FLAGS) * count
                is_acting = roster.data + (ROSTER_ROWS * row + ACTING) * count
                is_observed = roster.data + (ROSTER_ROWS * row + OBSERVED) * count
                memcpy(self.agent_flags.data + 2 * env_id * count, shown, 2 * count)
                for i in range(count):
                    slot = env_id * count + i
                    own = (IS_TRANSITION if has_acted[i] else 0) | (0 if is_observed[i] else UNOBSERVED)
                    if is_acting[i] and (kind & IS_FIRST or not has_acted[i]):
                        own |= IS_FIRST
                    self.agent_kinds[slot] = kind & ~(IS_FIRST | IS_TRANSITION) | own
                    self.own_flags.data[2 * slot] = given[i] and not is_acting[i]
                    self.own_flags.data[2 * slot + 1] = given[count + i] and not is_acting[i]
                    if self.left_with[slot] is not None and (is_acting[i] or kind & (ENDS_EPISODE | STARTS_EPISODE)):
                        if kind & ENDS_EPISODE:
                            self.put_back(self.left_with[slot], row, i, is_observed[i], observations, finals)
                        self.left_with[slot] = None
                    if is_observed[i] and not is_acting[i] and not kind & ENDS_EPISODE:
                        self.left_with[slot] = deepcopy(take_values(self.trees[i], observations[self.agents[i]], row))
        return 0

    cdef int put_back(self, value, Py_ssize_t row, Py_ssize_t i, bint is_observed, observations, dict finals) except -1:
        """Give the agent `i` its last observation in a row that ends an episode, unless that has a newer one."""
        agent, tree = self.agents[i], self.trees[i]
        if row in finals:
            if not finals[row]["present"][OBSERVED, i]:
                finals[row][agent] = value
        elif self.repeats_last and not is_observed:
            observations[agent] = map_rows(tree, partial(with_row, row), observations[agent], tree.stack([value]))
        return 0

    cdef dict by_agent(self, cnp.ndarray batch, Py_ssize_t part):
        """New arrays, from a contiguous batch whose rows have, for each part, a number for each agent."""
        cdef Py_ssize_t row, size = cnp.PyArray_ITEMSIZE(batch), offset = part * len(self.agents) * size
        cdef Py_ssize_t width = cnp.PyArray_MultiplyList(batch.shape + 1, batch.ndim - 1) * size
        cdef cnp.ndarray column
        cdef dict columns = {}
        for agent in self.agents:
            column = columns[agent] = new_array(batch.descr, 1, batch.shape)
            for row in range(batch.shape[0]):
                memcpy(column.data + row * size, batch.data + row * width + offset, size)
            offset += size
        return columns

    cdef int add_agents(self, dict infos, Py_ssize_t count) except -1:
        """An agent has infos even where it is absent from every row."""
        for agent in self.agents:
            if agent not in infos:
                infos[agent] = {}
                infos.setdefault(f"_{agent}", np.zeros(count, bool))
        return 0

    cdef int add_finals(self, dict infos, list finals, Py_ssize_t count) except -1:
        final_info, present, states = infos["final_info"], np.zeros((count, len(self.agents)), bool), {}
        for row, observation in finals:
            present[row], states[row] = observation["present"][PRESENT], observation.get("state")
            infos["final_obs"][row] = {agent: observation[agent] for agent in self.agents}
        self.add_agents(final_info, count)
        final_info["present"] = self.by_agent(present, 0)
        if self.states is not None:
            blank = writable_blank(self.states)
            final_info["state"] = self.stacked(self.states.stack([states.get(row, blank) for row in range(count)]))
        return 0

    cdef object stacked(self, object states):
        """States that have no space come as a tuple of values, in which a blank one is None."""
        if type(self.states.root) is not CustomLeaf or type(states) is not tuple:
            return states
        values = {row: state for row, state in enumerate(states) if state is not None}
        return merge(values, len(states)) if values else np.full(len(states), None)


def with_row(row, rows, one):
    """A copy of an array or a list, in which that row is the only one of another."""
    rows = rows.copy()
    rows[row] = one[0]
    return rows


def interleave(*arrays):
    """The first row of each of some arrays or lists, then their second rows, and so on."""
    if type(arrays[0]) is list:
        return [value for row in zip(*arrays) for value in row]
    shape = arrays[0].shape
    batch = np.empty((shape[0], len(arrays), *shape[1:]), np.result_type(*{array.dtype for array in arrays}))
    for i, array in enumerate(arrays):
        batch[:, i] = array
    return batch.reshape(shape[0] * len(arrays), *shape[1:])


def split_by_agent(Tree tree not None, object actions, list agents, Py_ssize_t count):
    """A batch for each agent, from `count` interleaved rows of actions. They keep their type and dtype."""
    cdef list parts = tree.split(actions)
    cdef LeafNode leaf
    for leaf in tree.leaves:
        part = parts[leaf.index]
        refuse_one_action(leaf, part, count)
        if not (leaf.is_array and (isinstance(part, np.ndarray) or is_tensor(part)) and part.ndim):
            if not leaf.batches_itself and not has_members(part):
                raise misfit(leaf.path, f"a batch of {count} actions", show(part), ADVICE)
            parts[leaf.index] = leaf.unbatch(part)
        if len(parts[leaf.index]) != count:
            raise misfit(leaf.path, f"{count} actions", str(len(parts[leaf.index])), ADVICE)
    return {
        agent: tree.root.join([share(leaf, parts[leaf.index][i::len(agents)]) for leaf in tree.leaves])
        for i, agent in enumerate(agents)
    }


cdef object share(LeafNode leaf, object rows):
    return rows if leaf.is_array else leaf.rebatch(rows)


def infos_by_row(dict infos, list agents, Tree states, object is_real):
    """The agents' infos interleaved, and each environment's own repeated for all of its rows.

    `states` is the tree of a state that has a space. `is_real` has a boolean for each environment, and is the mask of
    what has none of its own.
    """
    cdef dict own = interleave_dicts([infos_of(agent, infos) for agent in agents], len(is_real)), rows = {}
    cdef set skipped = {"done", *agents, *[f"_{agent}" for agent in agents]}
    for key, value in infos.items():
        if key in skipped:
            continue
        if key in ("present", "acting"):
            rows[key] = interleave(*[value[agent] for agent in agents])
        elif key == "final_obs":
            rows[key] = objects([None if final is None else final[agent] for final in value for agent in agents])
        elif key == "final_info":
            rows[key] = infos_by_row(value, agents, states, infos["_final_info"])
        elif key == "state" and states is not None:
            rows[key] = map_rows(states, interleave, *[value] * len(agents))
        else:
            rows[key] = pick_rows(value, np.arange(len(is_real)).repeat(len(agents)), len(is_real))
        if key in ("present", "acting", "state") and f"_{key}" not in infos:
            rows[f"_{key}"] = is_real.repeat(len(agents))
    if shared := [key for key in own if key in rows]:
        raise ValueError(f"The info {shared[0]!r} is both an agent's and its environment's, and a row has one place.")
    return own | rows


cdef dict infos_of(object agent, dict infos):
    batch = infos.get(agent, {})
    if isinstance(batch, dict):
        return batch
    if any([info is not None for info in batch]):
        raise ValueError(f"The info of the agent {agent!r} must be a dict, but its batch is {show(batch)}.")
    return {}


cdef dict interleave_dicts(list dicts, Py_ssize_t count):
    cdef dict infos = {}
    for key in dict.fromkeys([key for each in dicts for key in each]):
        given = [each[key] for each in dicts if key in each]
        if all([isinstance(batch, dict) for batch in given]):
            infos[key] = interleave_dicts([each.get(key, {}) for each in dicts], count)
        elif not any([isinstance(batch, dict) for batch in given]) and common_dtype(given) is not None:
            blank = np.full_like(given[0], None) if given[0].dtype == object else np.zeros_like(given[0])
            infos[key] = interleave(*[each.get(key, blank) for each in dicts])
        else:
            infos[key] = objects([row_of(each, key, row) for row in range(count) for each in dicts])
    return infos


cdef object row_of(dict infos, object key, Py_ssize_t row):
    """One row's value as its environment gave it, or None."""
    if key not in infos or not infos.get(f"_{key}", {row: True})[row]:
        return None
    batch = infos[key]
    if isinstance(batch, dict):
        return {name: row_of(batch, name, row) for name in batch if f"_{name}" in batch and batch[f"_{name}"][row]}
    return batch[row]


cdef object objects(list values):
    return np.fromiter(values, object, len(values))
