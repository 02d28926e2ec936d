"""What a reset and a step mean for a whole vector environment, in the workers, and their results, in the parent."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t, uint8_t

from spacecodec._engine cimport (
    AFTER_END, ENDS_EPISODE, IS_FIRST, RESTARTED, STARTS_EPISODE, STEPPED, UNOBSERVED, Driver, Rows,
)
from spacecodec._wire.values cimport Reader, Writer, copy, get_bytes, get_count

from functools import partial
from itertools import accumulate, pairwise, starmap

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import VectorEnv

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import misfit, show
from spacecodec._codec.take import map_rows
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector._shard_infos import as_objects, join_results
from spacecodec.vector.base.driver import OUTCOME_SPACE, as_dict
from spacecodec.vector.base.front_end import CommonMethods
from spacecodec.vector.base.layer import autoreset_mode, is_from_a_library, layers
from spacecodec.vector.base.partial_resets import why_no_partial_resets
from spacecodec.vector.base.spaces import Description
from spacecodec.vector.base.steps import pick_rows

cnp.import_array()

cdef uint8_t RESET = IS_FIRST | STARTS_EPISODE
cdef uint64_t ONES = 0x0101010101010101ULL
OUTCOMES = compile_space(spaces.Dict(dict(zip(("rewards", "terminations", "truncations"), OUTCOME_SPACE))))


@cython.final
cdef class ShardDriver(Driver):
    """A shard autoresets by itself. For the base class an episode ends only in a restart, which ends them all."""

    noun = "shard"
    cdef cnp.ndarray kinds  # of its last rows
    cdef object observations  # its last, or None if it has raised since
    cdef object only_rows  # of the reset that is under way

    def __init__(self, env):
        if not isinstance(env, VectorEnv) or env.num_envs < 1:
            advice = "For single environments, use AsyncVectorEnv"
            raise TypeError(f"one of vector_env_fns returned {show(env)}, which is no vector environment. {advice}.")
        self.env, self.kinds = env, np.zeros(env.num_envs, np.uint8)

    def describe(self, bint is_env_zero):
        env = self.env
        common = Description(env.single_observation_space, env.single_action_space, dict(env.metadata), env.render_mode)
        return common, len(self.kinds), autoreset_mode(env), why_no_partial_resets(env), hasattr(env.unwrapped, "call")

    cpdef tuple reset(self, dict keywords):
        mask, before = keywords.pop("only_rows", None), None
        if mask is not None:
            if self.is_replacement or self.observations is None and not self.is_trusted():
                raise ResetNeeded(f"Shard {self.writer.env_id} has failed or is new, so reset all of its environments.")
            keywords["options"] = {**keywords["options"], "reset_mask": mask.copy()}
            before = None if self.is_trusted() else self.pack_rows(~mask)
        self.only_rows, self.observations, self.writer.has_result = mask, None, True  # if it raises, it may have moved
        self.observations, info = self.env.reset(**keywords)
        if before is not None and before != self.pack_rows(~mask):
            self.kinds[:], self.has_ended, self.is_replacement = RESET, True, True  # so a step begins afresh too
            raise ValueError(
                f"Shard {self.writer.env_id} changed observations outside its `reset_mask`. Reset all of its "
                'environments or, if it does honour the mask, give it `metadata["reset_mask"] = True`.'
            )
        return self.observations, info

    cdef bint is_trusted(self) except -1:
        """With a mask. Gymnasium's wrappers and ours honour it, though they may change the other observations."""
        is_known = hasattr(self.env.unwrapped, "call") and all(map(is_from_a_library, map(type, layers(self.env))))
        return is_known or bool(self.env.metadata.get("reset_mask"))

    cdef bytes pack_rows(self, mask):
        cdef Writer out = Writer()
        tree, pick = self.writer.observations.tree, partial(pick_rows, rows=np.flatnonzero(mask), count=len(mask))
        tree.pack_batch(map_rows(tree, pick, self.observations), out)
        return out.to_bytes()

    cpdef step(self, action):
        self.observations, self.writer.has_result, vectors = None, True, None
        self.observations, rewards, terminations, truncations, info = self.env.step(action)
        try:
            rewards = rewards if cnp.PyArray_Check(rewards) else to_numpy(rewards)
            if cnp.PyArray_SIZE(rewards) > self.kinds.shape[0] == len(rewards):
                vectors, rewards = rewards.astype(np.float64, casting="same_kind"), np.zeros(len(rewards))
            self.write_outcomes(rewards, terminations, truncations)
        except (TypeError, ValueError):  # the episodes that have ended must be noted all the same
            self.write_outcomes(np.zeros(len(self.kinds)), terminations, truncations)
            raise
        self.write_rows(self.observations, vectors, info)

    cdef int write_outcomes(self, rewards, terminations, truncations) except -1:
        written = self.writer.write_outcomes(
            {"rewards": rewards, "terminations": terminations, "truncations": truncations})
        return self.note_steps(written["terminations"], written["truncations"]) if self.kind & STEPPED else 0

    cdef int note_steps(self, cnp.ndarray terminations, cnp.ndarray truncations) except -1:
        """Eight rows at a time, each in a byte of a word."""
        cdef uint64_t kinds = 0, terminated = 0, truncated = 0, were_over, are_over
        cdef uint64_t end = ENDS_EPISODE | (RESET if self.resets_same_step else 0), step = self.kind
        cdef uint64_t after_end = AFTER_END | (RESET if self.resets_next_step else step)
        cdef Py_ssize_t row, size
        for row in range(0, self.kinds.shape[0], 8):
            size = min(self.kinds.shape[0] - row, 8)
            copy(&kinds, self.kinds.data + row, size)
            copy(&terminated, terminations.data + row, size)
            copy(&truncated, truncations.data + row, size)
            were_over = any_of(kinds & ONES * ENDS_EPISODE) & ~any_of(kinds & ONES * IS_FIRST)
            are_over = any_of(terminated | truncated)
            kinds = were_over * after_end | (were_over ^ ONES) * step | are_over * end
            copy(self.kinds.data + row, &kinds, size)
        if isinstance(self.env, CommonMethods) and not self.env._changes_steps():  # it knows of its own restarts
            self.kinds[:] = np.frombuffer(self.env._row_kinds, np.uint8) | step & (STARTS_EPISODE | AFTER_END)
        return 0

    cdef int answer_restart(self, Reader* last) except -1:
        size = len(self.kinds)
        last_kinds = np.frombuffer(get_bytes(last, size)[:size], np.uint8)
        tree, everyone = self.writer.observations.tree, np.ones(size, bool)
        observations, info = tree.unpack_batch(last, get_count(last)), {"restarted": everyone, "_restarted": everyone}
        self.has_ended, self.kind = True, RESTARTED | ENDS_EPISODE | (RESET if self.resets_same_step else UNOBSERVED)
        self.kinds[:] = self.kind | np.where(last_kinds & (ENDS_EPISODE | IS_FIRST) == ENDS_EPISODE, AFTER_END, 0)
        if self.resets_same_step:
            final = {"final_obs": as_objects(tree, observations, everyone), "final_info": info}
            observations, info = self.start_episode({})
            info = {**final, "_final_obs": everyone, "_final_info": everyone, **info}
        self.write_outcomes(np.zeros(size), ~everyone, everyone)
        return self.write_rows(observations, None, info)

    cdef int write(self, observations, outcome, extra, info) except -1:
        """Of a reset."""
        self.kinds[slice(None) if self.only_rows is None else self.only_rows] = self.kind
        zeros = np.zeros(len(self.kinds), bool)
        self.write_outcomes(zeros, zeros, zeros)
        return self.write_rows(observations, None, info)

    cdef int write_rows(self, observations, vectors, info) except -1:
        self.writer.write_kinds(self.kinds.data)
        self.writer.write_row(observations, vectors, as_dict(info))
        self.has_unwritten_reset = False
        return 0


cdef inline uint64_t any_of(uint64_t word) noexcept:
    """1 in each byte that is not 0."""
    return ((word & ONES * 127) + ONES * 127 | word) >> 7 & ONES


@cython.final
cdef class ShardCollector:
    cdef tuple shards
    cdef tuple reward_shape  # of one environment's, as the first vector had it

    def __init__(self, shards):
        self.shards, self.reward_shape = shards, ()

    def steps(self, Rows rows not None):
        observations, (rewards, terminations, truncations) = rows.observations(), rows.outcomes().values()
        if rows.has_extras() or self.reward_shape:
            rewards = self.vectors(rows, rewards)
        infos = [own for own, _ in rows.info_list()]
        infos = self.join(rows, infos, observations, terminations | truncations) if any(infos) else {}
        return observations, rewards, terminations, truncations, infos

    def resets(self, Rows rows not None):
        observations, fresh = rows.observations(), dict(zip(rows.fresh, rows.info_list()))
        infos = [fresh[shard][0] if shard in fresh else {} for shard in rows.ids]
        return observations, self.join(rows, infos, observations, np.zeros(rows.selection.count, bool))

    cdef dict join(self, Rows rows, list infos, observations, ended):
        return join_results(infos, self.parts(rows), rows.results.observations.tree, observations, ended)

    cdef list parts(self, Rows rows):
        """Each shard's slice of the batch."""
        return list(starmap(slice, pairwise([0, *accumulate([len(self.shards[shard]) for shard in rows.ids])])))

    cdef object vectors(self, Rows rows, numbers):
        """A reset and a restart have zeros, of no shape."""
        given = rows.extras()
        self.reward_shape = self.reward_shape or next(iter(given.values())).shape[1:]
        batch = np.zeros((len(numbers), *self.reward_shape))
        for i, part in enumerate(self.parts(rows)):
            own = given[i] if i in given else numbers[part] if numbers[part].any() else batch[part]
            if own.shape[1:] != self.reward_shape:
                expected = f"shape {self.reward_shape}, as the first had"
                rows.reject([i], misfit(("reward",), expected, f"shape {own.shape[1:]}", "Give all rewards one shape"))
            batch[part] = own
        return batch
