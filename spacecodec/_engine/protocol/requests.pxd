# A request and its reply. Most of both lies in the rows of the batches; what does not is a payload.
#
# The payload of a request, if it has one, is for
#     STEP     the action's leaves as values (a shard's as batches), where they are in no columns
#     RESET    the keyword arguments, packed by the Serializer
#     CALL     a function and its arguments, likewise
#     RESTART  the kinds of the last rows of an environment whose worker was replaced, and its observation
#
# The payload of a reply is the Serializer's for a failure or the result of a call, or else bytes with any of
#     a block with the final info, and one with what the batches do not hold of the final observation
#     a block with the info, and after it the outcome's extra array
#     the observation's leaves that are not arrays

from libc.stdint cimport uint32_t, uint8_t


cdef enum Op:
    STEP
    RESET
    CALL
    RESTART  # in place of a step that was meant for a lost environment
    LONE_CALL  # only what a call is awaited as, if it is not in lock step and so lets other requests start
    OP_COUNT

cdef struct Request:
    uint8_t op
    uint8_t buffer  # where the observation goes
    uint8_t in_place  # that buffer also holds the last observation
    uint8_t action_format  # the RowFormat whose columns hold the action, or 0
    uint8_t info_format  # the one whose columns take an info that fits it, or 0
    uint8_t has_payload
    uint8_t in_lock_step
    uint8_t report_each  # as soon as it is done, without waiting for the worker's other environments

cdef struct Run:
    # One request for neighbouring environments of one worker. A lock step is one run for each worker.
    Request request
    uint32_t first
    uint32_t count

cdef enum Status:
    # The bits of a reply.
    FAILED = 1
    HAS_PAYLOAD = 2
    HAS_FINAL = 4
    INFO_IN_PAYLOAD = 8
    INFO_IN_COLUMNS = 16
    HAS_EXTRA = 32
    OVERWRITING = 64  # no reply yet: the worker is in the middle of the last observation's row
    ROW_LOST = 128  # beside FAILED: the environment did step or reset, and the failure came after that

cdef enum:
    # Each environment has a row in each buffer of observations. Its next observation goes to one that neither holds
    # its last nor is lent to the caller.
    BUFFERS = 5
    FINAL_BUFFER = BUFFERS  # for the last observation of an episode, where the reply has the next one's first
    BLANK_BUFFER = BUFFERS + 1  # never written
    # The buffers from here on are one ring, where large observations lie in the order in which their steps finish.
    RING = BUFFERS + 2
    RING_BUFFERS = 4
    MIN_LOAN_BYTES = 1 << 18  # below this, copying a leaf's batch is faster than lending it


cdef inline Op awaited_as(Request request) noexcept:
    """A reset that is not in lock step is received among the steps, as a restart is."""
    if request.op == Op.CALL:
        return Op.CALL if request.in_lock_step else Op.LONE_CALL
    return Op.RESET if request.op == Op.RESET and request.in_lock_step else Op.STEP
