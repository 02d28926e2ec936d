"""A Driver says what a request means for one kind of environment, and gives the result to a ResultWriter."""

cimport cython

from spacecodec._codec.slots cimport write_slot
from spacecodec._engine.protocol.batches cimport Batches, observation_layout, outcome_layout
from spacecodec._engine.protocol.formats cimport RowFormat
from spacecodec._engine.protocol.requests cimport FINAL_BUFFER, Status
from spacecodec._wire.stream cimport begin_block, end_block, put_byte, writer
from spacecodec._wire.values cimport pack_as_numpy, pack_value

from collections import namedtuple

from spacecodec._wire.pickling import UnportableError
from spacecodec.errors import EncodeError

Misfit = namedtuple("Misfit", ["observation", "info"], module=__name__)


cdef class Driver:
    """Drives one environment. Each method that is given a `result` ends with one call of its `write`."""

    def __init__(self, env):
        self.env = env

    def describe(self, bint is_first):
        """What the front end needs to know of the environment. `is_first` says that it is environment 0."""
        raise NotImplementedError

    def configure(self, dict options):
        """Take the `driver_options` of the Setup, before any request."""

    def take_over(self, seed):
        """Learn that the environment replaces a lost one. `seed`, unless it is None, is for its first reset."""

    cpdef reset(self, dict keywords, ResultWriter result):
        raise NotImplementedError

    cpdef reset_as_step(self, dict keywords, ResultWriter result):
        """Reset, for a caller who will get the result in a batch of steps."""
        raise NotImplementedError

    cpdef step(self, action, ResultWriter result):
        raise NotImplementedError

    cpdef revive(self, observation, ResultWriter result):
        """Answer a step that was meant for the lost environment, whose last observation this is."""
        raise NotImplementedError

    def call(self, function, arguments):
        return function(self.env, *arguments)

    def close(self):
        self.env.close()


@cython.final
cdef class ResultWriter:
    """Puts a result into its environment's rows, and what has no column into the payload."""

    def __init__(self, Batches batches, setup, courier):
        self.batches, self.batch_infos, self.payload = batches, setup.batch_infos, writer(courier.takes_parcels)
        self.observations = observation_layout(setup.observations, batches.num_envs)
        self.outcomes = outcome_layout(setup.outcomes, batches.num_envs)

    cpdef write(self, observation, outcome, info):
        """`outcome` is a value of the Setup's `outcomes`, and `info` a dict."""
        cdef Batches batches = self.batches
        cdef RowFormat format = None
        write_slot(self.outcomes, batches.outcomes, outcome, self.env_id, None)
        if type(info) is not dict or len(<dict>info):
            self.pack_info(info)
            if self.request.info_format and not self.status & Status.HAS_FINAL:
                format = batches.info_formats.get(self.request.info_format)
            if format is not None and format.fits(self.payload.data + 8, self.payload.size - 8):
                format.store(self.env_id, self.payload.data + 8)
                self.status, self.payload.size = self.status | Status.INFO_IN_COLUMNS, 0
            else:
                self.status |= Status.INFO_IN_PAYLOAD
        # Last, when nothing else can fail: in place, the row holds the last observation.
        if self.request.in_place:
            batches.statuses[self.env_id] = Status.OVERWRITING
        slot = self.request.buffer * batches.num_envs + self.env_id
        write_slot(self.observations, batches.observations, observation, slot, self.payload)

    def write_any(self, observation, outcome, info):
        """Like `write`, but an observation that does not fit leaves a blank row, and a Misfit in place of the info."""
        size, status = self.payload.size, self.status
        try:
            self.write(observation, outcome, info)
        except EncodeError:
            self.payload.size, self.status = size, status
            self.write(self.observations.tree.blank(), outcome, Misfit(observation, info))

    cpdef write_final(self, observation, info):
        """Before `write`, keep the end of an episode. The environment may then reuse both objects."""
        self.status |= Status.HAS_FINAL
        self.pack_info(info)
        cdef Py_ssize_t start = begin_block(self.payload)
        slot = <Py_ssize_t>FINAL_BUFFER * self.batches.num_envs + self.env_id
        try:
            put_byte(self.payload, True)  # it fits
            for part in self.observations.tree.split(observation):
                put_byte(self.payload, type(part) is int)  # which is to stay one, as it is in no batch
            write_slot(self.observations, self.batches.observations, observation, slot, self.payload)
        except EncodeError:  # some environments end with None, which no other vector environment minds here
            self.payload.size = start
            put_byte(self.payload, False)
            self.pack_as_given(observation)
        end_block(self.payload, start)

    cdef int pack_info(self, object info) except -1:
        cdef Py_ssize_t start = begin_block(self.payload)
        try:
            self.pack_as_given(info)
        except UnportableError as error:
            where = "info" if str(error).startswith("[") else "info: "
            error.args = (f"{where}{error}. Leave it out of the info, or put plain data in its place.",)
            raise
        end_block(self.payload, start)
        return 0

    cdef int pack_as_given(self, object value) except -1:
        return pack_as_numpy(self.payload, value) if self.batch_infos else pack_value(self.payload, value)
