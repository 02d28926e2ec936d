"""A video of each chosen episode."""

from __future__ import annotations

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, Final

import numpy as np
from gymnasium.vector import AutoresetMode

from spacecodec._codec.messages import show
from spacecodec._engine import RowKind, check_ids, keep_before_autoreset
from spacecodec._extras import needing
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base.layer import Env, obstacle
from spacecodec.wrappers._relay import Results
from spacecodec.wrappers._wrapper import Wrapper

CODEC: Final = "libx264"


class RecordVideo(Wrapper):
    """Films episodes into `folder`, as "env-0-episode-0.mp4" and so on. It needs render_mode="rgb_array", and PyAV.

    It films the environments `env_ids`: all of their episodes, or those for whose number `episode_trigger` is true.
    Each environment counts its own from 0. If a name is taken, the new file gets a suffix.
    """

    def __init__(
        self,
        envs: Env,
        folder: str | os.PathLike[str],
        env_ids: Iterable[int] | None = (0,),
        episode_trigger: Callable[[int], bool] | None = None,
    ) -> None:
        super().__init__(envs)
        with needing("av", "RecordVideo"):
            import av
        av.Codec(CODEC, "w")
        if self.render_mode != "rgb_array":
            raise ValueError(f'RecordVideo needs environments with render_mode="rgb_array", not {self.render_mode!r}.')
        if episode_trigger is not None and not callable(episode_trigger):
            raise TypeError(f"`episode_trigger` must be a function of an episode's number, got {show(episode_trigger)}")
        self._autoresets = self.autoreset_mode is AutoresetMode.SAME_STEP
        if self._autoresets and (not hasattr(self.unwrapped, "apply") or hasattr(self.unwrapped, "shards")):
            raise ValueError(f"{self.unwrapped} resets before an episode's last frame can be had. Use another mode.")
        self._episodes = dict.fromkeys(check_ids(env_ids, self.num_envs), 0)
        """By environment, how many have taken a step. A reset that another follows at once begins none."""
        self._is_filmed, self._trigger = np.isin(np.arange(self.num_envs), list(self._episodes)), episode_trigger
        self._folder, self._fps = Path(folder).expanduser().absolute(), self.metadata.get("render_fps") or 30
        self._folder.mkdir(parents=True, exist_ok=True)
        self._first_frames: dict[int, Any] = {}
        """For each episode that has yet to take a step, its frame, or None if it is not chosen."""
        self._videos: dict[int, _Video] = {}
        self._finish_all = weakref.finalize(self, _finish, self._videos, os.getpid())

    def close(self, timeout: float | None = None, terminate: bool | None = None, **kwargs: Any) -> None:
        """Finish the videos, and close what lies beneath with `timeout`, `terminate` and any other keywords."""
        try:
            self._finish_all()
        finally:
            super().close(timeout, terminate, **kwargs)

    def _update(self, results: Results) -> None:
        for row in self._is_filmed[results.env_ids].nonzero()[0].tolist():
            env_id, kind = int(results.env_ids[row]), RowKind(int(results.kinds[row]))
            if kind & RowKind.STEPPED and not kind & (RowKind.RESTARTED | RowKind.AFTER_END):
                self._film_step(env_id, bool(kind & RowKind.STARTS_EPISODE))
            if kind & (RowKind.ENDS_EPISODE | RowKind.STARTS_EPISODE) and env_id in self._videos:
                self._videos.pop(env_id).close()
            if kind & RowKind.STARTS_EPISODE:
                self._begin(env_id)

    def _begin(self, env_id: int) -> None:
        if env_id in self._first_frames:
            is_chosen = self._first_frames[env_id] is not None
        else:
            is_chosen = self._trigger is None or self._trigger(self._episodes[env_id])
        self._first_frames[env_id] = self._frame(env_id) if is_chosen else None
        self._last_frame(env_id, _render if is_chosen else None)

    def _film_step(self, env_id: int, was_reset: bool) -> None:
        if env_id in self._first_frames:
            number, self._episodes[env_id] = self._episodes[env_id], self._episodes[env_id] + 1
            if (first := self._first_frames.pop(env_id)) is not None:
                self._videos[env_id] = _Video(self._folder, f"env-{env_id}-episode-{number}", self._fps, first)
        if env_id in self._videos:
            self._videos[env_id].add(_checked(self._last_frame(env_id, None)) if was_reset else self._frame(env_id))

    def _frame(self, env_id: int) -> Any:
        env: Any = self.env
        return _checked(env.render()[env_id] if obstacle(env, "apply") else env.render(env_ids=[env_id])[0])

    def _last_frame(self, env_id: int, render: Callable[[Any], Any] | None) -> Any:
        """In same-step mode only the worker can have it. `render` is how it is to get the next."""
        base: Any = self.unwrapped
        key = id(self), env_id
        return base.apply(keep_before_autoreset, key, render, env_ids=[env_id])[0] if self._autoresets else None


def _render(env: Any) -> Any:
    return to_numpy(env.render()).copy()  # which the reset may draw over


def _checked(frame: Any) -> Any:
    array = to_numpy(frame)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4):
        raise ValueError(f"A frame must be uint8 of shape (height, width, 3), got {array.dtype} of {array.shape}.")
    height, width, _ = array.shape
    return np.pad(array[..., :3], [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # players need even sides


class _Video:
    """The encoder is in this process, since a worker that was forked meanwhile would hold a pipe to it open."""

    def __init__(self, folder: Path, name: str, fps: float, first: Any) -> None:
        import av

        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                (path := folder / f"{name}{suffix}.mp4").touch(exist_ok=False)
                break
        self._file, self._as_frame = av.open(str(path), "w"), av.VideoFrame.from_ndarray
        self._stream = self._file.add_stream(CODEC, Fraction(float(fps)).limit_denominator(1001))
        self._stream.height, self._stream.width, _ = first.shape
        self.add(first)

    def add(self, frame: Any) -> None:
        self._file.mux(self._stream.encode(self._as_frame(frame, "rgb24")))

    def close(self) -> None:
        with self._file:
            self._file.mux(self._stream.encode())


def _finish(videos: dict[int, _Video], pid: int) -> None:
    while videos and os.getpid() == pid:
        videos.popitem()[1].close()
