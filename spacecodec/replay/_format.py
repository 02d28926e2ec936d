"""A buffer as a manifest and some .npy files. docs/replay.md describes them, and they must go on loading."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from spacecodec._codec.leaves import ArrayLeaf
from spacecodec._codec.node import LeafNode
from spacecodec._codec.stored import as_stored, check_alike, describe, from_line, label, to_line
from spacecodec._codec.table import Table
from spacecodec._wire.npy import CHUNK_BYTES, find_data, write_rows
from spacecodec.replay._ring import EDGES, MAX_PRIORITY, Ring

FORMAT, VERSION = "spacecodec replay", 1
FILE_NAME = re.compile(r"[a-z_]+-\d+\.[0-9a-f]{16}\.(npy|json)", re.ASCII)
Open = Callable[[str], AbstractContextManager[IO[bytes]]]

_LINK_COLUMNS = {"terminations": "?", "truncations": "?", "is_first": "?", "observation_rows": "<i8"}
_BYTE = np.dtype(np.uint8)
_NONE, _LOST = EDGES


def write(ring: Ring, create: Open, token: str) -> bytes:
    """Write the files, whose names have the `token`, a chunk at a time. Returns the manifest."""
    files: dict[str, Any] = {}

    def put(name: str, dtype: Any, row_shape: tuple[int, ...], chunks: Iterable[NDArray[Any]]) -> None:
        files[name] = {"name": f"{name.partition('[')[0]}-{len(files)}.{token}.npy"}
        with create(files[name]["name"]) as file:
            files[name]["crc32"] = write_rows(file, dtype, row_shape, chunks)

    for name, dtype in _LINK_COLUMNS.items():
        put(name, dtype, (), (columns[name] for columns in _link_columns(ring)))
    if ring.sums is not None:
        put("priorities", "<f8", (), map(ring.sums[ring.capacity :].__getitem__, _positions(ring)))
    for table in (ring.observations, ring.choices, ring.rewards):
        for leaf in table.tree.leaves:
            groups, step = _slots(ring) if table is ring.observations else _positions(ring), _rows_in_chunk(leaf)
            parts = (table.get_column(leaf, few[at : at + step]) for few in groups for at in range(0, len(few), step))
            if isinstance(leaf, ArrayLeaf):
                put(label(leaf.path), leaf.dtype, leaf.shape, parts)
            else:
                lines = (b"".join(map(to_line, each)) for each in map(partial(table.unpack, as_stored(leaf)), parts))
                put(label(leaf.path), _BYTE, (), (np.frombuffer(each, _BYTE) for each in lines))
    manifest = {"format": FORMAT, "version": VERSION, "transitions": ring.count, "added": ring.added}
    manifest |= {"observations": sum(map(len, _slots(ring))), "reward_shape": ring.rewards.space["rewards"].shape}
    manifest |= {"highest_priority": ring.highest, "generator": ring.bits.state}
    manifest |= {"spaces": _spaces(ring), "files": files}
    return json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1).encode()


def _rows_in_chunk(leaf: LeafNode) -> int:
    return CHUNK_BYTES // max(leaf.packed_size, 8) + 1 if leaf.packed_size >= 0 else 64


def _positions(ring: Ring) -> Iterator[NDArray[np.int64]]:
    """Those of the transitions, oldest first."""
    for first in range(ring.added - ring.count, ring.added, 1 << 14):
        yield np.arange(first, min(first + (1 << 14), ring.added), dtype=np.int64) % ring.capacity


def _slots(ring: Ring) -> Iterator[NDArray[np.int64]]:
    """Each transition's next observation, and then the observation of each that follows no other."""
    for links in map(ring.links.take, _positions(ring)):
        yield links["next_observation"].astype(np.int64)
    for links in map(ring.links.take, _positions(ring)):
        yield links["observation"][links["previous"] < 0].astype(np.int64)


def _link_columns(ring: Ring) -> Iterator[dict[str, NDArray[Any]]]:
    rows, oldest = ring.count, (ring.added - ring.count) % ring.capacity
    for links in map(ring.links.take, _positions(ring)):
        previous, terminations = links["previous"].astype(np.int64), links["terminations"]
        truncations = links["truncations"] | ((links["following"] < 0) & ~terminations)
        own = np.where(previous < 0, rows + np.cumsum(previous < 0) - 1, (previous - oldest) % ring.capacity)
        yield dict(zip(_LINK_COLUMNS, (terminations, truncations, previous == _NONE, own), strict=True))
        rows += int((previous < 0).sum())


def _spaces(ring: Ring) -> dict[str, str]:
    return describe({**ring.observations.space.spaces, **ring.choices.space.spaces})


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: manifest[key] for key in manifest if key != "crc32"}, sort_keys=True).encode())


def parse(text: bytes) -> dict[str, Any]:
    """The manifest, if it is one that this release can read."""
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"manifest.json is not JSON: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError("manifest.json is not that of a saved replay buffer.")
    if manifest.get("version") != VERSION:
        raise ValueError(f"It has version {manifest.get('version')!r}, and this spacecodec reads {VERSION}. Upgrade.")
    if manifest.get("crc32") != _checksum(manifest):
        raise ValueError("manifest.json has been altered: its checksum is wrong.")
    return manifest


class Saved:
    """Making one checks every file, and changes nothing."""

    def __init__(self, ring: Ring, text: bytes, open_file: Open) -> None:
        self.ring, self.manifest, self.open, self.starts = ring, parse(text), open_file, dict[str, int]()
        try:
            self._check()
        except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(f"It is not as `save` writes it: {error!r}.") from error

    def _check(self) -> None:
        ring, manifest = self.ring, self.manifest
        check_alike(manifest["spaces"], _spaces(ring), "the saved one")
        self.count, self.total, self.added = manifest["transitions"], manifest["observations"], manifest["added"]
        self.reward_shape, self.highest = tuple(manifest["reward_shape"]), float(manifest["highest_priority"])
        counts = [self.count, self.total, self.added, *self.reward_shape]
        if not all(type(each) is int and 0 <= each < 2**62 for each in counts) or self.count > min(counts[1:3]):
            raise ValueError(f"The manifest's counts are impossible: {counts}.")
        self.bits = np.random.PCG64()
        self.bits.state = manifest["generator"]
        names = {**_LINK_COLUMNS, **({"priorities": "<f8"} if "priorities" in manifest["files"] else {})}
        self.columns = {name: self._whole(name, np.dtype(dtype)) for name, dtype in names.items()}
        rows, priorities = self.columns["observation_rows"], np.append(self.columns.get("priorities", 0), self.highest)
        is_own = (rows >= self.count) | ((rows >= 0) & (rows < np.arange(self.count)) & ~self.columns["is_first"])
        is_in_range = self.total == self.count + (rows >= self.count).sum() and (is_own & (rows < self.total)).all()
        if not is_in_range or np.bincount(rows).max(initial=0) > 1:
            raise ValueError("Its `observation_rows` do not link the observations into episodes.")
        if not ((priorities >= 0) & (priorities <= MAX_PRIORITY)).all():
            raise ValueError("Its priorities are out of range.")
        self._verify("rewards", np.dtype("<f8"), (self.count, *self.reward_shape))
        self.packed = {}
        for table, length in [(ring.observations, self.total), (ring.choices, self.count)]:
            for leaf in table.tree.leaves:
                if isinstance(leaf, ArrayLeaf):
                    self._verify(label(leaf.path), leaf.dtype, (length, *leaf.shape))
                else:
                    self.packed[leaf] = self._values(table, leaf, length)

    @contextmanager
    def _file(self, name: str) -> Iterator[IO[bytes]]:
        """It stands at its data, once `_verify` has found that."""
        if not FILE_NAME.fullmatch(file_name := self.manifest["files"][name]["name"]):
            raise ValueError(f"The manifest has {file_name!r} for {name}, which is not a name that `save` gives.")
        with self.open(file_name) as file:
            file.seek(self.starts.get(name, 0))
            yield file

    def _verify(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> None:
        entry = self.manifest["files"][name]
        with self._file(name) as file:
            try:
                self.starts[name] = find_data(file, entry["crc32"], dtype, shape)
            except ValueError as error:
                raise ValueError(f"The file {entry['name']}, of {name}, is {error}.") from None

    def _whole(self, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
        self._verify(name, dtype, (self.count,))
        with self._file(name) as file:
            return np.frombuffer(file.read(), dtype)

    def _values(self, table: Table, leaf: LeafNode, length: int) -> list[Any]:
        self._verify(name := label(leaf.path), _BYTE, None)
        with self._file(name) as file:
            packed = table.pack(as_stored(leaf), map(from_line, file))
        if len(packed) != length:
            raise ValueError(f"The file of {name} has {len(packed)} values, and not {length}.")
        return packed

    def load(self) -> None:
        """The kept transitions' next observations get the first slots. If this is interrupted, the ring is empty."""
        ring, kept = self.ring, min(self.count, self.ring.capacity)
        skipped, ranks = self.count - kept, np.arange(kept)
        columns = {name: column[skipped:] for name, column in self.columns.items()}
        positions, rows = (self.added - kept + ranks) % ring.capacity, columns["observation_rows"]
        follows = (rows >= skipped) & (rows < self.count)
        sources, slots = np.concatenate([skipped + ranks, rows[~follows]]), np.full(self.total, -1, np.int64)
        slots[sources] = np.arange(len(sources))
        sums = ring.new_sums() if "priorities" in columns else None
        rewards = ring.new_rewards(self.reward_shape if kept else ())
        ring.observations.grow(len(sources))
        ring.restore(0, 0, 0, None, 1)
        ring.rewards = rewards
        links, before = ring.links, positions[rows[follows] - skipped]
        links["observation"][positions], links["next_observation"][positions] = slots[rows], ranks
        links["previous"][positions] = np.where(columns["is_first"], _NONE, _LOST)
        links["following"][positions] = _NONE
        links["previous"][positions[follows]], links["following"][before] = before, positions[follows]
        for name in ("terminations", "truncations"):
            links[name][positions] = columns[name]
        if sums is not None:
            sums[ring.capacity + positions] = columns["priorities"]
        self._fill(ring.observations, slots)
        for table in (ring.choices, ring.rewards):
            self._fill(table, np.concatenate([np.full(skipped, -1, np.int64), positions]))
        ring.bits = self.bits
        ring.restore(kept, self.added, len(sources), sums, self.highest)

    def _fill(self, table: Table, slots: NDArray[np.int64]) -> None:
        """`slots` has one for each row of the files, or -1."""
        for leaf in table.tree.leaves:
            if not isinstance(leaf, ArrayLeaf):
                table.set_column(leaf, slots, self.packed[leaf])
                continue
            with self._file(label(leaf.path)) as file:
                for at in range(0, len(slots), step := _rows_in_chunk(leaf)):
                    size = len(chunk := slots[at : at + step]) * leaf.packed_size
                    table.set_column(leaf, chunk, np.frombuffer(file.read(size), _BYTE, size))
