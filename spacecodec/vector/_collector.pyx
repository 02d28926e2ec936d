"""Results in the form that Gymnasium's vector environments give them. This runs in the parent."""

cimport cython

from spacecodec._engine.parent.rows cimport Rows

from spacecodec.vector import _rewards

cdef tuple UNBATCHED = ("final_obs",)
cdef str REWARD_KEY = _rewards.KEY


@cython.final
cdef class GymnasiumCollector:
    cdef readonly object rewards
    cdef bint are_numbers  # the first reward was one

    def __init__(self):
        self.rewards = _rewards.RewardShape()

    def steps(self, Rows rows not None):
        rewards, terminations, truncations = rows.outcomes()
        infos = rows.infos(UNBATCHED)
        if not self.are_numbers or REWARD_KEY in infos:
            rewards = self.shape_rewards(rows, rewards, infos.pop(REWARD_KEY, None), infos.pop(f"_{REWARD_KEY}", ()))
        for row, observation in rows.final_observations():
            if infos["final_obs"][row] is None:  # else the info of the reset has that key too, and wins
                infos["final_obs"][row] = observation
        return rows.observations(), rewards, terminations, truncations, infos

    def resets(self, Rows rows not None):
        infos = rows.infos(UNBATCHED)
        return rows.observations(), infos

    cdef object shape_rewards(self, Rows rows, object numbers, object vectors, object mask):
        if vectors is not None and vectors.ndim > 1 and vectors.shape[1:] == self.rewards.shape and mask.all():
            return vectors
        batch = self.rewards.batch(rows, numbers, {row: vectors[row] for row, has in enumerate(mask) if has})
        self.are_numbers = self.rewards.shape == ()
        return batch


@cython.final
cdef class ListingCollector:
    """Leaves the infos in a list, each as Gymnasium's worker would send it."""

    cdef readonly object rewards

    def __init__(self, rewards):
        self.rewards = rewards

    def steps(self, Rows rows not None):
        numbers, terminations, truncations = rows.outcomes()
        finals, pairs = dict(rows.final_observations()), rows.info_list()
        infos = [{**end, "final_obs": finals[row], **own} if end else own for row, (own, end) in enumerate(pairs)]
        vectors = {row: info.pop(REWARD_KEY) for row, info in enumerate(infos) if REWARD_KEY in info}
        return rows.observations(), self.rewards.batch(rows, numbers, vectors), terminations, truncations, infos

    def resets(self, Rows rows not None):
        infos = {env_id: own for env_id, (own, _) in zip(rows.fresh, rows.info_list())}
        return rows.observations(), [infos.get(env_id, {}) for env_id in rows.ids]
