"""A batch of results on its way through a wrapper, and where each of its rows stands in its episode."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t

from spacecodec._codec.trees cimport tree_of
from spacecodec._wire.arrays cimport cast, new_array
from spacecodec.wrappers._batches cimport pick, replace, stack, unstack

import numpy as np
from gymnasium.vector import AutoresetMode

from spacecodec._wire.tensors import to_numpy

cnp.import_array()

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
