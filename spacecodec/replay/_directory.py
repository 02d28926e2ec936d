"""A saved buffer's directory. Each save's files have names of their own, and to replace the manifest commits them."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO

from spacecodec._os.storage import sole_writer, sync_names
from spacecodec.replay._format import FILE_NAME, Saved, parse, write
from spacecodec.replay._ring import Ring

MANIFEST = "manifest.json"


def save(ring: Ring, path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    _files_in_use(path)  # before the lock, which may be a file
    with sole_writer(path):
        token = secrets.token_hex(8)
        try:
            _tidy(path)
            manifest = write(ring, partial(_create, path), token)
            with _create(path, f"manifest-0.{token}.json") as file:
                file.write(manifest)
            sync_names(path)
            os.replace(file.name, path / MANIFEST)
            sync_names(path)
        finally:
            _tidy(path)


def load(ring: Ring, path: Path) -> None:
    try:
        with _open(path, MANIFEST) as file:
            Saved(ring, file.read(), partial(_open, path)).load()
    except ValueError as error:
        raise ValueError(f"The replay buffer in {path} cannot be loaded. {error}") from error


def to_files(ring: Ring) -> dict[str, bytes]:
    """The same in memory, by their names."""
    files: dict[str, BytesIO] = {}
    manifest = write(ring, lambda name: contextlib.nullcontext(files.setdefault(name, BytesIO())), "0" * 16)
    return {MANIFEST: manifest, **{name: file.getvalue() for name, file in files.items()}}


def from_files(ring: Ring, files: dict[str, bytes]) -> None:
    Saved(ring, files[MANIFEST], lambda name: BytesIO(files[name])).load()


def _files_in_use(path: Path) -> set[str]:
    """Those that the manifest names. Without one, the directory may have only what a killed save leaves."""
    try:
        if (path / MANIFEST).is_file():
            return {entry["name"] for entry in parse((path / MANIFEST).read_bytes())["files"].values()}
        if others := [name for name in os.listdir(path) if name[0] != "." and not FILE_NAME.fullmatch(name)]:
            raise ValueError(f"It has {others[0]!r}, and no {MANIFEST}.")
    except ValueError as error:
        raise FileExistsError(f"{path} is not a saved replay buffer, so `save` leaves it alone. {error}") from None
    return set()


def _tidy(path: Path) -> None:
    for name in set(filter(FILE_NAME.fullmatch, os.listdir(path))) - _files_in_use(path):
        with contextlib.suppress(OSError):  # on Windows a reader may have it open; the next save tries again
            (path / name).unlink()


@contextlib.contextmanager
def _create(path: Path, name: str) -> Iterator[IO[bytes]]:
    with open(path / name, "x+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _open(path: Path, name: str) -> IO[bytes]:
    if not (path / name).is_file():  # to open a pipe would hang
        raise FileNotFoundError(f"The replay buffer in {path} cannot be loaded. The file {name} is missing.")
    return open(path / name, "rb")
