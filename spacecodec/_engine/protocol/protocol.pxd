# What passes between the engine and a worker. Every transport carries the same bytes.
#
# A request is a Request and then
#     STEP     the action's leaves, as values
#     RESET    a pickle of the keyword arguments
#     CALL     a pickle of a function and its arguments
#     REVIVE   the last observation of an environment whose worker was replaced
#
# A reply is a Reply and then
#     after a failure   a pickled Failure
#     after a call      the pickled result
#     otherwise         a dict with "final_info" and "final_obs" if the environment was reset in this step,
#                       the observation's leaves (less those that went into a frame), and the info
#
# A message, for a transport that has no mailboxes, is any number of records: an environment's id and a block.

from libc.stdint cimport int64_t, uint8_t

from spacecodec._wire.stream cimport Writer, put, put_int


cdef enum Op:
    IDLE
    STEP
    RESET
    CALL
    REVIVE

cdef struct Request:
    uint8_t op
    uint8_t frame  # where a large observation goes
    uint8_t eager  # report this one as soon as it is done, without waiting for the worker's other environments

cdef struct Reply:
    double reward
    double finished_at  # only for an eager request
    int64_t observation_at  # offsets from the start of the reply
    int64_t info_at
    uint8_t failed
    uint8_t terminated
    uint8_t truncated
    uint8_t frame


cdef inline int put_record(Writer message, Py_ssize_t env_id, Writer body) except -1:
    put_int(message, env_id)
    put_int(message, body.size)
    return put(message, body.data, body.size)
