"""Results as dicts by agent. This runs in the parent."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from spacecodec._codec.custom cimport CustomLeaf, writable_blank
from spacecodec._codec.node cimport Tree
from spacecodec._engine.parent.rows cimport Rows
from spacecodec._wire.arrays cimport new_array

import threading
from copy import deepcopy

import numpy as np

from spacecodec._engine.parent.merge import merge

cnp.import_array()

cdef tuple UNBATCHED = ("final_obs",)


@cython.final
cdef class ParallelCollector:
    """`states` is the tree of the environments' states, or None if they are not wanted."""

    cdef list agents
    cdef Tree states
    cdef bint reuses_batches
    cdef object latest  # has the `flags` of each thread's latest steps

    def __init__(self, agents, Tree states, bint copy):
        self.agents, self.states, self.reuses_batches = list(agents), states, not copy
        self.latest = threading.local()

    def steps(self, Rows rows not None):
        rewards, flags, done = rows.outcomes()
        observations, infos = self.resets(rows)
        infos["done"], self.latest.flags = done, flags
        if finals := rows.final_observations():
            self.add_finals(infos, finals, len(done))
        return observations, self.by_agent(rewards, 0), self.by_agent(flags, 0), self.by_agent(flags, 1), infos

    def resets(self, Rows rows not None):
        observations, infos = rows.observations(), rows.infos(UNBATCHED)
        roster = observations.pop("present")
        self.add_agents(infos, len(roster))
        infos["present"], infos["acting"] = self.by_agent(roster, 0), self.by_agent(roster, 1)
        infos["done"] = cnp.PyArray_NewCopy(observations.pop("done"), cnp.NPY_CORDER)
        if self.states is not None:
            states = self.stacked(observations.pop("state"))
            infos["state"] = deepcopy(states) if self.reuses_batches else states
        return observations, infos

    @property
    def endings(self):
        """For AgentsAsEnvs: the two flags that it shows for the latest steps, each by row and agent."""
        flags = self.latest.flags
        return flags[:, 2], flags[:, 3]

    cdef dict by_agent(self, cnp.ndarray batch, Py_ssize_t kind):
        """New arrays, from a contiguous batch whose rows have, for each kind, a number for each agent."""
        cdef Py_ssize_t row, size = cnp.PyArray_ITEMSIZE(batch), offset = kind * len(self.agents) * size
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
            present[row], states[row] = observation["present"][0], observation.get("state")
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
