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


def load(ring: Ring, path: Path, tries: int = 10) -> None:
    """It starts again if another process has saved meanwhile, and so has taken the files away."""
    text = _file(path, MANIFEST).read_bytes()
    try:
        Saved(ring, text, lambda name: _file(path, name).open("rb")).load()
    except FileNotFoundError:
        if tries == 1 or _file(path, MANIFEST).read_bytes() == text:
            raise
        load(ring, path, tries - 1)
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
        raise FileExistsError(f"{path} is not a saved buffer. {error} Delete it, or save elsewhere.") from None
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


def _file(path: Path, name: str) -> Path:
    if not (path / name).is_file():  # to open a pipe would hang
        cause = f"The file {name} is missing." if path.is_dir() else "It is not a directory, as `save` writes."
        raise FileNotFoundError(f"The replay buffer in {path} cannot be loaded. {cause}")
    return path / name
