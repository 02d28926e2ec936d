"""From dicts by agent, with a row for each environment, to batches with a row for each agent, and back."""

from spacecodec._codec.node cimport LeafNode, Tree, has_members

import numpy as np

from spacecodec._codec.messages import misfit, show
from spacecodec._wire.tensors import is_tensor

cdef str ADVICE = "Pass one action for each agent of each environment"


def interleave(Tree tree not None, list batches):
    """One batch, of the first row of each of `batches`, then their second rows, and so on."""
    cdef list split = [tree.split(batch) for batch in batches], parts = []
    cdef LeafNode leaf
    for leaf in tree.leaves:
        columns = [each[leaf.index] for each in split]
        if leaf.is_array:
            parts.append(interleave_arrays(columns))
        else:
            parts.append(leaf.rebatch([value for row in zip(*[leaf.unbatch(c) for c in columns]) for value in row]))
    return tree.root.join(parts)


cpdef object interleave_arrays(list arrays):
    shape = arrays[0].shape
    batch = np.empty((shape[0], len(arrays), *shape[1:]), np.result_type(*{array.dtype for array in arrays}))
    for i, array in enumerate(arrays):
        batch[:, i] = array
    return batch.reshape(shape[0] * len(arrays), *shape[1:])


def deal(Tree tree not None, object actions, list agents, Py_ssize_t count):
    """The inverse, for `count` rows of actions. They keep their type and dtype."""
    cdef list parts = tree.split(actions)
    cdef LeafNode leaf
    for leaf in tree.leaves:
        part = parts[leaf.index]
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
            rows[key] = interleave_arrays([value[agent] for agent in agents])
        elif key == "final_obs":
            rows[key] = objects([None if final is None else final[agent] for final in value for agent in agents])
        elif key == "final_info":
            rows[key] = infos_by_row(value, agents, states, infos["_final_info"])
        elif key == "state" and states is not None:
            rows[key] = interleave(states, [value] * len(agents))
        else:
            rows[key] = repeated(value, len(agents))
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


cdef object repeated(object value, Py_ssize_t times):
    if isinstance(value, dict):
        return {key: repeated(member, times) for key, member in value.items()}
    return value.repeat(times, axis=0) if isinstance(value, np.ndarray) else value


cdef dict interleave_dicts(list dicts, Py_ssize_t count):
    cdef dict infos = {}
    for key in dict.fromkeys([key for each in dicts for key in each]):
        given = [each[key] for each in dicts if key in each]
        if all([isinstance(batch, dict) for batch in given]):
            infos[key] = interleave_dicts([each.get(key, {}) for each in dicts], count)
        elif are_alike(given):
            blank = np.full_like(given[0], None) if given[0].dtype == object else np.zeros_like(given[0])
            infos[key] = interleave_arrays([each.get(key, blank) for each in dicts])
        else:
            infos[key] = objects([row_of(each, key, row) for row in range(count) for each in dicts])
    return infos


cdef bint are_alike(list batches) except -1:
    """Whether one array can hold them all, with no value changed."""
    if any([isinstance(batch, dict) for batch in batches]) or len({batch.shape for batch in batches}) > 1:
        return False
    dtypes = {batch.dtype for batch in batches}
    if len(dtypes) > 1 and all([dtype.kind in "biuf" for dtype in dtypes]):
        common = np.result_type(*dtypes)
        return all([batch.dtype.kind == "f" or batch.astype(common).tolist() == batch.tolist() for batch in batches])
    return len(dtypes) == 1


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
