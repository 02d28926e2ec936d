"""A worker's environments, and what each request does to one of them. Every transport runs this."""

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from libc.string cimport memcpy, memset

from spacecodec._codec.leaves cimport ArrayLeaf, Piece, clean_data
from spacecodec._codec.node cimport LeafNode
from spacecodec._os.platform cimport wall_time
from spacecodec._wire.stream cimport Reader, Writer, put, reader, reserve, take, take_block, take_count, take_rest
from spacecodec._wire.values cimport pack_as_numpy, pack_value
from spacecodec._engine.parent.actions cimport unpack_action
from spacecodec._engine.protocol.protocol cimport Op, Reply, Request, put_record

import traceback
from collections.abc import Mapping

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._codec.exact import exact_array
from spacecodec._wire.tensors import to_numpy
from spacecodec._codec.messages import misfit, show
from spacecodec._wire.pickling import dumps, loads
from spacecodec._engine.protocol.failure import capture
from spacecodec._engine.protocol.setup import Description

cnp.import_array()

cdef tuple REAL_SCALARS = (int, np.floating, np.integer, np.bool_)


@cython.final
cdef class Member:
    cdef object reset(self, dict keywords):
        if self.seed is not None and keywords.get("seed") is None:
            keywords["seed"] = self.seed
        result = self.env.reset(**keywords)
        self.needs_reset, self.is_fresh, self.seed = False, False, None
        return result


@cython.final
cdef class Stepper:
    """An environment that could not be set up answers every request with that exception. A reset tries again."""

    def __init__(self, env_fns, Py_ssize_t first_id):
        cdef Member member
        self.first_id, self.members, self.failures, self.makers = first_id, [], {}, {}
        self.reply = Writer()
        for env_id, env_fn in enumerate(env_fns, first_id):
            member = Member()
            member.id, member.env_fn = env_id, env_fn
            self.members.append(member)
            self.build(member)

    cdef int build(self, Member member) except -1:
        self.failures.pop(member.id, None)
        try:
            env = member.env_fn()
            if self.makers.setdefault(id(getattr(env, "unwrapped", env)), member.id) != member.id:
                raise ValueError("two of env_fns returned the same object; each must make a new environment")
            member.env = env
        except Exception as error:
            self.failures[member.id] = capture(error)
        return 0

    def describe(self):
        """For each environment, whether it works, and its pickled Description or Failure."""
        cdef Member member
        results = []
        for member in self.members:
            if member.id in self.failures:
                results.append((False, self.failures[member.id]))
                continue
            env = member.env
            try:
                metadata = dict(env.metadata) if member.id == 0 else {}
                description = Description(env.observation_space, env.action_space, metadata, env.render_mode)
                results.append((True, dumps(description)))
            except Exception as error:
                results.append((False, capture(error)))
        return results

    def configure(self, bytes pickled_setup):
        cdef Member member
        try:
            setup = loads(pickled_setup)
        except Exception as error:
            self.failures = dict.fromkeys([member.id for member in self.members], capture(error))
            return
        self.observations, self.actions = setup.observations, setup.actions
        self.resets_next_step = setup.autoreset_mode is AutoresetMode.NEXT_STEP
        self.resets_same_step = setup.autoreset_mode is AutoresetMode.SAME_STEP
        self.batch_infos, self.is_local = setup.batch_infos, setup.is_local
        for member in self.members:
            member.is_fresh, member.seed = member.id in setup.seeds, setup.seeds.get(member.id)

    def close(self):
        cdef Member member
        members, self.members = self.members, []
        for member in members:
            try:
                if member.env is not None:
                    member.env.close()
            except Exception:  # the others must still be closed
                traceback.print_exc()

    def answer(self, bytes message):
        """The message of replies to a message of requests."""
        cdef Reader records = reader(message, len(message))
        cdef Writer replies = Writer()
        while records.at < records.end:
            put_record(replies, self.handle_record(&records), self.reply)
        return replies.to_bytes()

    cdef Py_ssize_t handle_record(self, Reader* records) except -1:
        """Handle the next record of a message, and return its environment's id."""
        cdef Reader request
        cdef Py_ssize_t env_id = take_count(records)
        take_block(records, &request)
        self.handle(env_id, request)
        return env_id

    cdef int handle(self, Py_ssize_t env_id, Reader source) except -1:
        """Carry out one request, and leave the answer in `self.reply`."""
        cdef Member member = <Member>self.members[env_id - self.first_id]
        cdef Request request = (<const Request*>take(&source, sizeof(Request)))[0]
        cdef Reply head
        if member.env is None and request.op == Op.RESET and self.observations is not None:
            self.build(member)
        cdef bytes failure = self.failures.get(env_id) if self.failures else None
        memset(&head, 0, sizeof(Reply))
        head.frame = request.frame
        self.reply.clear()
        reserve(self.reply, sizeof(Reply))
        try:
            if failure is not None:
                pass
            elif request.op == Op.STEP:
                self.step(member, &source, &head)
            elif request.op == Op.RESET:
                observation, info = member.reset(loads(take_rest(&source)))
                self.report(member, observation, info, &head)
            elif request.op == Op.REVIVE:
                head.truncated = True
                self.conclude(member, self.observations.unpack(&source), {"restarted": True}, &head)
            else:
                self.call(member, &source)
        except SystemExit:
            raise
        except BaseException as error:
            failure = capture(error)
        if failure is not None:
            head.failed, self.reply.size = True, sizeof(Reply)
            put(self.reply, <const char*>failure, len(failure))
        if request.eager:
            head.finished_at = wall_time()
        memcpy(self.reply.data, &head, sizeof(Reply))
        return 0

    cdef int step(self, Member member, Reader* request, Reply* head) except -1:
        if member.needs_reset:
            observation, info = member.reset({})
            return self.report(member, observation, info, head)
        if member.is_fresh:  # with autoreset disabled, a truncated environment may be stepped again
            member.reset({})
        observation, reward, terminated, truncated, info = member.env.step(unpack_action(self.actions, request))
        head.reward = PyFloat_AS_DOUBLE(reward) if isinstance(reward, float) else as_reward(reward)
        head.terminated, head.truncated = <bint>terminated, <bint>truncated
        return self.conclude(member, observation, info, head)

    cdef int conclude(self, Member member, object observation, object info, Reply* head) except -1:
        """Apply the autoreset mode to the outcome of a step."""
        if head.terminated or head.truncated:
            member.needs_reset = self.resets_next_step
            if self.resets_same_step:
                # Packed before the reset, which may reuse the same array and the same dict.
                self.pack_info({"final_info": as_dict(info), "final_obs": observation})
                observation, info = member.reset({})
        return self.report(member, observation, info, head)

    cdef int report(self, Member member, object observation, object info, Reply* head) except -1:
        cdef list parts = self.observations.split(observation)
        cdef LeafNode leaf
        cdef const char* data
        head.observation_at = self.reply.size
        for leaf in self.observations.leaves:
            data = clean_data(<ArrayLeaf>leaf, parts[leaf.index]) if leaf.is_array else NULL
            if self.frames is not None and leaf.is_array:
                if data == NULL:
                    parts[leaf.index] = (<ArrayLeaf>leaf).fit(parts[leaf.index])
            elif data != NULL:
                put(self.reply, data, leaf.packed_size)
            else:
                leaf.pack(parts[leaf.index], self.reply)
        head.info_at = self.reply.size
        self.pack_info(as_dict(info))
        return 0 if self.frames is None else self.fill_frame(member, parts, head.frame)

    cdef int fill_frame(self, Member member, list parts, int frame) except -1:
        """Done once nothing more can fail, since with `copy=False` the frame holds the last observation."""
        cdef LeafNode leaf
        cdef Piece piece
        for leaf in self.observations.leaves:
            if leaf.is_array:
                _owner = (<ArrayLeaf>leaf).stage(parts[leaf.index], &piece)
                memcpy(self.frames.row(frame, leaf, member.id), piece.data, piece.size)
        return 0

    cdef int pack_info(self, object info) except -1:
        return pack_as_numpy(self.reply, info) if self.batch_infos else pack_value(self.reply, info)

    cdef int call(self, Member member, Reader* request) except -1:
        function, arguments = loads(take_rest(request))
        try:
            result = function(member.env, *arguments)
        except ResetNeeded:  # as from `render`, where the caller did reset the environment that this one replaces
            if not member.is_fresh:
                raise
            member.env.reset(seed=member.seed)
            result = function(member.env, *arguments)
        cdef bytes pickled = dumps(result, self.is_local)
        return put(self.reply, <const char*>pickled, len(pickled))


cdef inline object as_dict(object info):
    if isinstance(info, dict):
        return info
    if isinstance(info, Mapping):
        return dict(info)
    raise TypeError(f"an info must be a dict, but the environment returned {show(info)}")


cdef double as_reward(object reward) except? -1:
    if isinstance(reward, REAL_SCALARS):
        return float(reward)
    array = to_numpy(reward)
    if array.size != 1:
        raise misfit(("reward",), "one number", f"shape {array.shape}", "Return a single reward")
    return (array if array.dtype.kind in "biuf" else exact_array(array, np.dtype(float), ("reward",))).item()
