"""What runs in a worker: the loop that serves requests, the base of drivers, and the writer of their results.

Every backend and transport runs this.
"""

cimport cython
from libc.stdint cimport uint32_t, uint8_t
from libc.string cimport memcpy

from spacecodec._codec.layout cimport read_slots, write_slot, write_slots
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.ragged cimport RegisteredLeaf
from spacecodec._codec.selection cimport Selection, select_range
from spacecodec._engine.protocol.batches cimport (
    AFTER_END, ENDS_EPISODE, IS_FIRST, IS_TRANSITION, RESTARTED, STARTS_EPISODE, STEPPED, UNOBSERVED, Batches,
    RowFormat, observation_layout, outcome_layout, row_span,
)
from spacecodec._engine.protocol.requests cimport FINAL_BUFFER, RING, Op, Request, Run, Status
from spacecodec._engine.transport.interface cimport WorkerEnd
from spacecodec._os.platform cimport load, now, publish
from spacecodec._wire.values cimport (
    Reader, Writer, begin_block, end_block, get_byte, pack_value, put_byte, reader, unpack_value, writer,
)

import traceback
from collections import namedtuple
from contextlib import suppress

from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._wire.pickling import UnportableError
from spacecodec.errors import EncodeError

Misfit = namedtuple("Misfit", ["observation", "info"], module=__name__)

cdef uint32_t NOBODY = 0xFFFFFFFFu
cdef str DAEMON_ADVICE = (
    "If the environment needs processes of its own, pass `daemon=False`. "
    "If it is a whole vector environment, make one of ours with `spacecodec.vector.make_vec` instead."
)


cdef class Driver:
    """Drives one environment: it knows where that is in its episode, applies the autoreset mode, and writes each row.

    A subclass says what a reset and a step are for its kind of environment, in the methods up to `close`.
    """

    noun = "environment"

    def __init__(self, env):
        self.env = env

    def describe(self, bint is_env_zero):
        """What the front end needs to know of the environment."""
        raise NotImplementedError

    def configure(self):
        """Called once `self.setup` is there, before any request."""

    cpdef tuple reset(self, dict keywords):
        """Reset the environment, and return its observation and its info."""
        raise NotImplementedError

    cpdef step(self, action):
        """Step the environment, and give the result to `write_step`."""
        raise NotImplementedError

    cpdef write_restart(self, observation):
        """Give `write_step` the end of a lost environment's episode, whose last observation this is."""
        raise NotImplementedError

    cpdef bint step_after_end(self) except -1:
        """If the environment cannot go on past an episode's end, give `write_step` a result and return True."""
        return False

    cpdef blank_outcome(self):
        """The outcome in the row of a reset."""
        return ()

    def call(self, function, arguments):
        try:
            return function(self.env, *arguments)
        except ResetNeeded:  # as from `render`, where the caller did reset the environment that this one replaces
            if not self.is_replacement:
                raise
            self.env.reset(seed=self.seed)
            return function(self.env, *arguments)

    def close(self):
        self.env.close()

    cdef int set_again(self, str name, function, arguments) except -1:
        """Repeat a call that set an attribute of the environment that this one replaces."""
        own = getattr(self.env, "__dict__", {})
        was_there = name in own or getattr(self.env, "unwrapped", self.env) is self.env
        try:
            function(self.env, *arguments)
        except Exception:  # its setter may need an episode
            self.env.reset(seed=self.seed)
        else:
            if was_there or name not in own:
                return 0
            del own[name]  # no layer had it. If a reset creates it, a value on the outermost would only hide it
            with suppress(Exception):
                self.env.reset(seed=self.seed)
        function(self.env, *arguments)
        return 0

    cdef int answer_reset(self, dict keywords, uint8_t kind) except -1:
        observation, info = self.start_episode(keywords)
        self.kind, self.writer.has_result = kind | IS_FIRST | STARTS_EPISODE, True
        return self.write(observation, self.blank_outcome(), None, info)

    cdef int answer_step(self, action) except -1:
        self.kind = STEPPED | (AFTER_END if self.has_ended and not self.resets_same_step else 0)
        if self.has_ended and self.resets_next_step:
            return self.answer_reset({}, AFTER_END)
        if self.has_ended and self.step_after_end():
            return 0
        if self.is_replacement:  # with autoreset disabled, a truncated environment may be stepped again
            self.start_episode({})
        self.kind |= IS_TRANSITION | (STARTS_EPISODE | AFTER_END if self.has_unwritten_reset else 0)
        self.step(action)
        return 0

    cdef int answer_restart(self, Reader* last) except -1:
        cdef uint8_t last_kind = get_byte(last)
        self.kind = RESTARTED | UNOBSERVED | (AFTER_END if last_kind & (ENDS_EPISODE | IS_FIRST) == ENDS_EPISODE else 0)
        self.write_restart(self.writer.observations.tree.unpack(last))
        return 0

    cdef tuple start_episode(self, dict keywords):
        if self.seed is not None and keywords.get("seed") is None:
            keywords["seed"] = self.seed
        cdef tuple first = self.reset(keywords)
        self.has_ended, self.has_unwritten_reset, self.is_replacement, self.seed = False, True, False, None
        return first

    cdef int write(self, observation, outcome, extra, info) except -1:
        self.writer.write(observation, outcome, extra, info, self.kind)
        self.has_unwritten_reset = False
        return 0

    cpdef write_step(self, observation, outcome, info, bint has_ended, extra=None):
        """Apply the autoreset mode to the result of a step, and write the row.

        `outcome` is a value of the Setup's `outcomes`. `extra` is a part of it whose shape the Setup cannot know, such
        as a reward that is a vector.
        """
        self.has_ended, self.writer.has_result = has_ended, True
        if has_ended:
            self.kind |= ENDS_EPISODE
            if self.resets_same_step:
                self.writer.write_final(observation, info)
                for entry in self.before_autoreset.values() if self.before_autoreset else ():
                    entry[1] = entry[0](self.env)
                observation, info = self.start_episode({})
                self.kind = self.kind & ~UNOBSERVED | IS_FIRST | STARTS_EPISODE
        self.write(observation, outcome, extra, info)


def keep_before_autoreset(Driver driver, key, function):
    """For `apply`: keep `function(env)` at each same-step autoreset, or with None stop. Returns `key`'s last one."""
    driver.before_autoreset = driver.before_autoreset or {}
    _, kept = driver.before_autoreset.pop(key, (None, None))
    if function is not None:
        driver.before_autoreset[key] = [function, None]
    return kept


@cython.final
cdef class ResultWriter:
    """Puts a result into its environment's rows, and what has no column into the payload."""

    def __init__(self, Batches batches, setup, serializer):
        self.batches, self.payload = batches, writer(serializer.in_one_process)
        self.batch_infos, self.keeps_misfits = setup.batch_infos, setup.keeps_misfits
        self.observations = observation_layout(setup.observations, batches)
        self.outcomes = outcome_layout(setup.outcomes, batches.num_rows)

    cdef int write(self, observation, outcome, extra, info, uint8_t kind) except -1:
        write_slot(self.outcomes, self.batches.outcomes, outcome, self.env_id, None)
        if self.batches.row_kinds[self.env_id] != kind:  # mostly it is the same, and other cores may keep the line
            self.batches.row_kinds[self.env_id] = kind
        if not self.keeps_misfits:
            return self.write_row(observation, extra, info)
        size, status = self.payload.size, self.status
        try:
            return self.write_row(observation, extra, info)
        except EncodeError:
            self.payload.size, self.status = size, status
            return self.write_row(self.observations.tree.blank(), extra, Misfit(observation, info))

    cdef object write_outcomes(self, outcomes):
        """For a shard, this, `write_kinds` and `write_row` stand for `write`. Returns views of what was written."""
        cdef Selection rows = select_range(self.rows.start, self.rows.stop - self.rows.start)
        write_slots(self.outcomes, self.batches.outcomes, outcomes, rows)
        return read_slots(self.outcomes, self.batches.outcomes, rows, False)

    cdef void write_kinds(self, const char* kinds) noexcept:
        memcpy(self.batches.row_kinds + self.rows.start, kinds, self.rows.stop - self.rows.start)

    cdef int write_row(self, observation, extra, info) except -1:
        cdef Batches batches = self.batches
        cdef RowFormat format = None
        if extra is not None or type(info) is not dict or len(<dict>info):
            self.pack_info(info, extra)
            if self.request.info_format and not self.status & Status.HAS_FINAL:
                format = batches.info_formats.get(self.request.info_format)
            if format is not None and format.fits(self.payload.data + 8, self.payload.size - 8):
                format.store(self.env_id, self.payload.data + 8)
                self.status, self.payload.size = self.status | Status.INFO_IN_COLUMNS, 0
            else:
                self.status |= Status.INFO_IN_PAYLOAD
        # Last, when nothing else can fail: in place, the row holds the last observation.
        if self.request.in_place:
            batches.statuses[self.env_id] = Status.OVERWRITING | Status.FAILED
        if self.slot < 0:
            self.slot, batches.finish_times[self.env_id] = batches.take_place(self.env_id), now()
        if batches.row_starts is None:
            return write_slot(self.observations, batches.observations, observation, self.slot, self.payload)
        slots = select_range(self.slot, self.rows.stop - self.rows.start)
        return write_slots(self.observations, batches.observations, observation, slots, self.payload)

    cdef int write_final(self, observation, info) except -1:
        """Before `write`, keep the end of an episode. The environment may then reuse both objects."""
        self.status |= Status.HAS_FINAL
        # Gymnasium's keys, of which the collector fills in the second.
        self.pack_info({"final_info": info, "final_obs": None} if self.batch_infos else info, None)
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
            pack_value(self.payload, observation, self.batch_infos)
        end_block(self.payload, start)
        return 0

    cdef int pack_info(self, info, extra) except -1:
        cdef Py_ssize_t start = begin_block(self.payload)
        try:
            pack_value(self.payload, info, self.batch_infos)
        except UnportableError as error:
            error.path = ("info", *error.path)
            error.args = (f"{error.args[0]}. Leave it out of the info, or put plain data in its place.",)
            raise
        if extra is not None:  # in the info's block, so that it gets columns as a steady info does
            self.status |= Status.HAS_EXTRA
            pack_value(self.payload, extra)
        end_block(self.payload, start)
        return 0


@cython.final
cdef class Server:
    """An environment that could not be set up answers every request with that exception. A reset tries again."""

    cdef object driver_class
    cdef dict env_fns
    cdef list drivers  # None for an environment that could not be made
    cdef Py_ssize_t first_id
    cdef uint32_t current  # another thread may look at it
    cdef object serializer
    cdef dict failures
    cdef dict makers  # by the id of each environment object, the id of the environment that it is

    cdef object setup
    cdef dict replacements
    cdef Tree actions
    cdef WorkerEnd end
    cdef Batches batches
    cdef ResultWriter writer
    cdef Writer action

    def __init__(self, driver_class, env_ids, serializer, makers=None):
        """The servers of one process share their `makers`."""
        self.driver_class, self.first_id, self.serializer = driver_class, env_ids.start, serializer
        self.drivers, self.failures, self.action = [None] * len(env_ids), {}, Writer()
        self.current, self.makers = NOBODY, {} if makers is None else makers

    @property
    def busy_id(self):
        """The environment whose constructor or request is under way, or was left by SystemExit. Else None."""
        cdef uint32_t current = load(&self.current)
        return None if current == NOBODY else current

    def build(self, env_fns):
        self.env_fns = dict(enumerate(env_fns, self.first_id))
        for env_id in self.env_fns:
            publish(&self.current, env_id)
            self.build_one(env_id)
        publish(&self.current, NOBODY)

    cdef int build_one(self, Py_ssize_t env_id) except -1:
        self.failures.pop(env_id, None)
        try:
            env = self.env_fns[env_id]()
            driver = <Driver?>self.driver_class(env)
            if self.makers.setdefault(id(getattr(env, "unwrapped", env)), env_id) != env_id:
                raise ValueError("two of env_fns returned the same object; each must make a new environment")
            self.drivers[env_id - self.first_id] = driver
        except Exception as error:
            if type(error) is AssertionError and str(error).startswith("daemonic processes are not allowed"):
                error.args = (f"{error}. {DAEMON_ADVICE}",)
            self.failures[env_id] = self.serializer.pack_error(error)
        return 0

    def describe(self):
        descriptions = []
        for env_id, driver in enumerate(self.drivers, self.first_id):
            try:
                works = env_id not in self.failures
                payload = driver.describe(env_id == 0) if works else self.failures[env_id]
                is_packed = works and (env_id == 0 or self.serializer.packs_all_descriptions)
                descriptions.append((works, self.serializer.pack(payload) if is_packed else payload))
            except MemoryError:  # the worker's failure, and not the environment's
                raise
            except Exception as error:
                descriptions.append((False, self.serializer.pack_error(error)))
        return descriptions

    def configure(self, config, WorkerEnd end):
        self.end, self.batches, self.replacements = end, end.batches, config.replacements
        try:
            self.setup = self.serializer.unpack(config.packed_setup)
        except Exception as error:
            self.failures = dict.fromkeys(self.env_fns, self.serializer.pack_error(error))
            return
        self.actions, self.writer = self.setup.actions, ResultWriter(self.batches, self.setup, self.serializer)
        for env_id in self.env_fns:
            self.configure_driver(env_id)
        if not self.failures:
            self.env_fns = None  # they may lead to the owner of the vector environment

    cdef int configure_driver(self, Py_ssize_t env_id) except -1:
        cdef Driver driver = self.drivers[env_id - self.first_id]
        if driver is not None:
            driver.setup, driver.writer = self.setup, self.writer
            driver.resets_next_step = self.setup.autoreset_mode is AutoresetMode.NEXT_STEP
            driver.resets_same_step = self.setup.autoreset_mode is AutoresetMode.SAME_STEP
            driver.configure()
            if env_id in self.replacements:
                self.take_over(env_id, driver, self.replacements[env_id])
        return 0

    cdef int take_over(self, Py_ssize_t env_id, Driver driver, object replacement) except -1:
        driver.is_replacement, driver.seed = True, replacement.seed
        for name, payload in replacement.attributes.items():
            try:
                function, arguments = self.serializer.unpack(payload)()
                driver.set_again(name, function, arguments)
            except Exception as error:
                failure = RuntimeError(f"After a restart, the attribute {name!r} could not be set again: {error!r}")
                failure.__cause__ = error
                self.failures[env_id] = self.serializer.pack_error(failure)
        return 0

    def close(self, spare=None):
        """Close the environments that are still open, except the one whose id is `spare`. Returns their number."""
        chosen = [i for i, driver in enumerate(self.drivers) if driver is not None and self.first_id + i != spare]
        for i in chosen:
            driver, self.drivers[i] = self.drivers[i], None
            try:
                driver.close()
            except Exception:  # the others must still be closed
                traceback.print_exc()
        return len(chosen)

    def serve(self):
        """Answer requests until there are no more."""
        cdef Run run
        cdef Py_ssize_t env_id
        while self.end.next_run(&run):
            for env_id in range(run.first, run.first + run.count):
                publish(&self.current, env_id)
                self.answer(env_id, run.request)
                publish(&self.current, NOBODY)
                if not self.end.reply(&run, env_id):
                    return

    cdef int answer(self, Py_ssize_t env_id, Request request) except -1:
        """Carry out one request, and leave the reply in the batches."""
        cdef Batches batches = self.batches
        cdef uint8_t status = Status.FAILED
        given = payload = None
        if request.has_payload:
            given, batches.request_payloads[env_id] = batches.request_payloads[env_id], None
        if self.failures:
            if request.op == Op.RESET and self.setup is not None and self.drivers[env_id - self.first_id] is None:
                self.build_one(env_id)
                self.configure_driver(env_id)
            payload = self.failures.get(env_id)
        if payload is None:
            try:
                payload, status = self.carry_out(env_id, request, given), self.writer.status
            except SystemExit:
                raise
            except BaseException as error:
                self.writer.payload.clear()  # the garbage collector cannot see its copies
                payload = self.serializer.pack_error(error)
                status |= Status.ROW_LOST if self.writer.has_result or isinstance(error, EncodeError) else 0
        if payload is not None:
            batches.reply_payloads[env_id], status = payload, status | Status.HAS_PAYLOAD
        if batches.statuses[env_id] != status:  # mostly it is the same, and other cores may keep the cache line
            batches.statuses[env_id] = status
        moment = now()
        if request.op == Op.STEP:
            batches.step_seconds[env_id] = moment - self.end.lap_start
        if request.report_each and (request.buffer != RING or status & Status.FAILED):  # else it has taken its place
            batches.finish_times[env_id] = moment
        self.end.lap_start = moment
        return 0

    cdef object carry_out(self, Py_ssize_t env_id, Request request, object given):
        """Returns the payload of the reply, or None."""
        cdef Driver driver = <Driver>self.drivers[env_id - self.first_id]
        cdef ResultWriter result = self.writer
        cdef Reader source
        result.env_id, result.request, result.status, result.has_result = env_id, request, 0, False
        result.rows = row_span(self.batches, env_id, env_id + 1)
        result.slot = -1 if request.buffer == RING else request.buffer * self.batches.num_rows + result.rows.start
        result.payload.clear()
        if request.op == Op.STEP:
            driver.answer_step(self.action_of(env_id, request, given))
        elif request.op == Op.RESET:
            driver.answer_reset(self.serializer.unpack(given), 0)
        elif request.op == Op.RESTART:
            source = reader(given, len(given))
            driver.answer_restart(&source)
        else:
            function, arguments = self.serializer.unpack(given)
            is_for_driver = function is keep_before_autoreset
            return self.serializer.pack(
                function(driver, *arguments) if is_for_driver else driver.call(function, arguments), for_call=True)
        return result.payload.to_payload() if result.payload.size else None

    cdef object action_of(self, Py_ssize_t env_id, Request request, object given):
        cdef Reader source
        cdef bint is_shard = self.batches.row_starts is not None
        if given is None:
            format = self.batches.action_formats.get(request.action_format)
            if is_shard:
                return self.actions.root.join(format.batches(self.writer.rows))
            self.action.clear()
            format.load(env_id, self.action)
            source = reader(self.action.data, self.action.size)
        else:
            source = reader(given, len(given))
        if type(self.actions.root) is not RegisteredLeaf and isinstance(self.actions.root, LeafNode):
            return unpack_value(&source)
        return self.actions.root.join([
            (<LeafNode>leaf).unpack(&source) if type(leaf) is RegisteredLeaf and not is_shard else unpack_value(&source)
            for leaf in self.actions.leaves
        ])
