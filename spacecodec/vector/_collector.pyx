"""Results in the form that Gymnasium's vector environments give them. This runs in the parent."""

cimport cython

from spacecodec._engine.parent.rows cimport Rows

cdef tuple UNBATCHED = ("final_obs",)


@cython.final
cdef class GymnasiumCollector:
    def steps(self, Rows rows not None):
        rewards, terminations, truncations = rows.outcomes()
        infos = rows.infos(UNBATCHED)
        for row, observation in rows.final_observations():
            if infos["final_obs"][row] is None:  # else the info of the reset has that key too, and wins
                infos["final_obs"][row] = observation
        return rows.observations(), rewards, terminations, truncations, infos

    def resets(self, Rows rows not None):
        infos = rows.infos(UNBATCHED)
        return rows.observations(), infos
