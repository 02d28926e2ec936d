"""A worker's environments, and the loop that serves requests for them. Every backend and transport runs this."""

cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.custom cimport RegisteredLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.requests cimport Op, Request, Run, Status
from spacecodec._engine.transport.interface cimport WorkerEnd
from spacecodec._engine.worker.driver cimport Driver, ResultWriter
from spacecodec._os.platform cimport now, wall_time
from spacecodec._wire.stream cimport Reader, Writer, reader
from spacecodec._wire.values cimport unpack_value

import traceback

cdef str DAEMON_ADVICE = (
    "If the environment needs processes of its own, pass `daemon=False`. "
    "If it is a whole vector environment, make one of ours with `spacecodec.vector.make_vec` instead."
)


@cython.final
cdef class Server:
    """An environment that could not be set up answers every request with that exception. A reset tries again."""

    cdef object driver_class
    cdef dict env_fns
    cdef list drivers  # None for an environment that could not be made
    cdef Py_ssize_t first_id
    cdef Py_ssize_t current
    cdef object courier
    cdef dict failures
    cdef dict makers  # by the id of each environment object, the id of the environment that it is

    cdef object setup
    cdef dict seeds
    cdef Tree actions
    cdef WorkerEnd end
    cdef Batches batches
    cdef ResultWriter result
    cdef Writer action

    def __init__(self, driver_class, env_ids, courier):
        self.driver_class, self.first_id, self.courier, self.current = driver_class, env_ids.start, courier, -1
        self.drivers, self.failures, self.makers, self.action = [None] * len(env_ids), {}, {}, Writer()

    @property
    def busy_id(self):
        """The environment whose constructor or request is under way, or was left by SystemExit. Else None."""
        return None if self.current < 0 else self.current

    def build(self, env_fns):
        self.env_fns = dict(enumerate(env_fns, self.first_id))
        for self.current in self.env_fns:
            self.build_one(self.current)
        self.current = -1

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
            self.failures[env_id] = self.courier.capture(error)
        return 0

    def describe(self):
        descriptions = []
        for env_id, driver in enumerate(self.drivers, self.first_id):
            try:
                failure = self.failures.get(env_id)
                descriptions.append((failure is None, failure or self.courier.pack(driver.describe(env_id == 0))))
            except MemoryError:  # the worker's failure, and not the environment's
                raise
            except Exception as error:
                descriptions.append((False, self.courier.capture(error)))
        return descriptions

    def configure(self, greeting, WorkerEnd end):
        self.end, self.batches, self.seeds = end, end.batches, greeting.seeds
        try:
            self.setup = self.courier.unpack(greeting.packed_setup)
        except Exception as error:
            self.failures = dict.fromkeys(self.env_fns, self.courier.capture(error))
            return
        self.actions, self.result = self.setup.actions, ResultWriter(self.batches, self.setup, self.courier)
        for env_id in self.env_fns:
            self.configure_driver(env_id)

    cdef int configure_driver(self, Py_ssize_t env_id) except -1:
        driver = self.drivers[env_id - self.first_id]
        if driver is not None:
            driver.configure(self.setup.driver_options)
            if env_id in self.seeds:
                driver.take_over(self.seeds[env_id])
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
            self.end.lap_start = now()
            for env_id in range(run.first, run.first + run.count):
                self.current = env_id
                self.answer(env_id, run.request)
                self.current = -1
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
            is_reset = request.op == Op.RESET or request.op == Op.RESET_AS_STEP
            if is_reset and self.setup is not None and self.drivers[env_id - self.first_id] is None:
                self.build_one(env_id)
                self.configure_driver(env_id)
            payload = self.failures.get(env_id)
        if payload is None:
            try:
                payload, status = self.carry_out(env_id, request, given), self.result.status
            except SystemExit:
                raise
            except BaseException as error:
                self.result.payload.clear()  # the garbage collector cannot see its parcels
                payload = self.courier.capture(error)
        if payload is not None:
            batches.reply_payloads[env_id], status = payload, status | Status.HAS_PAYLOAD
        if batches.statuses[env_id] != status:  # mostly it is the same, and other cores may keep the cache line
            batches.statuses[env_id] = status
        if request.op == Op.STEP:
            moment = now()
            batches.step_seconds[env_id], self.end.lap_start = moment - self.end.lap_start, moment
        if request.report_each:
            batches.finish_times[env_id] = wall_time()
        return 0

    cdef object carry_out(self, Py_ssize_t env_id, Request request, object given):
        """Returns the payload of the reply, or None."""
        cdef Driver driver = <Driver>self.drivers[env_id - self.first_id]
        cdef ResultWriter result = self.result
        cdef Reader source
        result.env_id, result.request, result.status = env_id, request, 0
        result.payload.clear()
        if request.op == Op.STEP:
            driver.step(self.action_of(env_id, request, given), result)
        elif request.op == Op.RESET:
            driver.reset(self.courier.unpack(given), result)
        elif request.op == Op.RESET_AS_STEP:
            driver.reset_as_step(self.courier.unpack(given), result)
        elif request.op == Op.REVIVE:
            source = reader(given, len(given))
            driver.revive(result.observations.tree.unpack(&source), result)
        else:
            return self.courier.pack_call(driver.call(*self.courier.unpack(given)))
        return result.payload.to_payload() if result.payload.size else None

    cdef object action_of(self, Py_ssize_t env_id, Request request, object given):
        cdef Reader source
        if given is None:
            self.action.clear()
            self.batches.action_formats.get(request.action_format).load(env_id, self.action)
            source = reader(self.action.data, self.action.size)
        else:
            source = reader(given, len(given))
        if type(self.actions.root) is not RegisteredLeaf and isinstance(self.actions.root, LeafNode):
            return unpack_value(&source)
        return self.actions.root.join([
            (<LeafNode>leaf).unpack(&source) if type(leaf) is RegisteredLeaf else unpack_value(&source)
            for leaf in self.actions.leaves
        ])
