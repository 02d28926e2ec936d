"""`reset`, `step` and `call`, and their halves.

These are compiled so that Ctrl-C cannot strike inside a half without the engine's knowing: it would then refuse the
`reset` that comes next.
"""

from spacecodec.vector import _arguments, _calls


cdef extern from *:
    bint FREE_THREADED "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"


class LockStep:
    def reset(self, *, seed=None, options=None):
        """Reset the environments, or those in `options["reset_mask"]`, and return all observations and the infos.

        An integer `seed` gives environment `i` the seed `seed + i`. A list of seeds or of options has one for each.
        """
        hold(self, "reset")
        try:
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        except KeyboardInterrupt:  # in a subclass's half
            self._engine.give_up()
            raise
        finally:
            let_go(self)

    def reset_async(self, seed=None, options=None):
        """Start a `reset` and return at once. `reset_wait` gives its result."""
        self._engine.start_resets(_arguments.reset_keywords(seed, options, self.num_envs), "reset_async")

    def reset_wait(self, timeout=None):
        """The result of `reset_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._engine.finish_resets(timeout, "reset_wait")

    def step(self, actions):
        """Step every environment. Returns batches of observations, rewards, terminations, truncations and infos."""
        hold(self, "step")
        try:
            self.step_async(actions)
            return self.step_wait()
        except KeyboardInterrupt:
            self._engine.give_up()
            raise
        finally:
            let_go(self)

    def step_async(self, actions):
        """Start a `step` and return at once. `step_wait` gives its result."""
        self._engine.start_steps(actions, None, "step_async")

    def step_wait(self, timeout=None):
        """The result of `step_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._engine.finish_lock_step(timeout, "step_wait")

    def call(self, /, *args, **kwargs):
        """`call(name, *args, **kwargs)` calls the method `name` of every environment, or gets that attribute."""
        name, args = name_and_arguments(args, kwargs)
        hold(self, "call")
        try:
            self.call_async(name, *args, **kwargs)
            return self.call_wait()
        except KeyboardInterrupt:
            self._engine.give_up()
            raise
        finally:
            let_go(self)

    def call_async(self, /, *args, **kwargs):
        """Start a `call` and return at once. `call_wait` gives its result."""
        name, args = name_and_arguments(args, kwargs)
        arguments = [(_calls.allowed(name), args, kwargs)] * self.num_envs
        self._engine.start_calls(_calls.call, arguments, None, "call_async")

    def call_wait(self, timeout=None):
        """The result of `call_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._engine.finish_calls(timeout, "call_wait")


cdef inline int hold(object envs, str caller) except -1:
    """Where there is a GIL, that keeps other threads out between the halves."""
    if FREE_THREADED:
        envs._engine.hold(caller)
    return 0


cdef inline int let_go(object envs) except -1:
    if FREE_THREADED:
        envs._engine.let_go()
    return 0


cdef tuple name_and_arguments(tuple args, dict kwargs):
    """The keyword `name` is the method's own, unless nothing else names the method."""
    if not args and "name" not in kwargs:
        raise TypeError("`call` needs the `name` of a method or an attribute")
    return (args[0], args[1:]) if args else (kwargs.pop("name"), ())
