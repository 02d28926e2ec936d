"""How a worker follows the process that owns it: it ends when the owner does, and not for the owner's signals."""

from spacecodec._os.platform cimport (
    Handle, raise_error, sc_die_in, sc_die_with, sc_is_orphaned, sc_leave_signal_to_owner,
)


def die_with(int owner, Handle sentinel):
    """End this process a second after the process `owner`. Where there are signals, it first gets SIGINT."""
    check(sc_die_with(owner, sentinel), "a thread cannot be started")


def is_orphaned():
    """Whether the owner given to `die_with` has ended."""
    return sc_is_orphaned()


def die_in(int seconds):
    check(sc_die_in(seconds), "a timer cannot be set")


def leave_signal_to_owner(int number, int owner):
    """Survive the signal whenever it may have gone to `owner` too."""
    check(sc_leave_signal_to_owner(number, owner), "a signal cannot be handled")


cdef int check(int code, str meaning) except -1:
    try:
        return raise_error(code) if code else 0
    except OSError as error:
        error.strerror = f"{error.strerror}: {meaning}"
        raise
