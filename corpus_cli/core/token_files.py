"""Token shards: HDF5 files whose arrays are contiguous, because chunked HDF5 cannot be memory-mapped.

A file that holds a conversation also has a mask: the starts and stops, in turn, of the ranges of ids that are not
trained. They ascend, and none crosses the border of a document.
"""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec.structs import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_file, digest_ranges, read_range
from corpus_cli.core.manifest import Layout, Mask, TokenFile, Vocabulary

VERSION = 1
MASKED_VERSION = 2  # Of a file with a mask.
HEAD = 4096  # All HDF5 metadata fits in front of the ids.
INDEX = np.dtype("<i8")


class TokenWriter:
    """Streams documents into one token file. `grow` is told of each write before it happens."""

    def __init__(
        self, file: BinaryIO, spools: Sequence[BinaryIO], vocabulary: Vocabulary, grow: Callable[[int], None]
    ) -> None:
        self._file, (self._offsets, self._records, self._mask) = file, spools
        self._vocabulary, self._grow = vocabulary, grow
        self._digest = hashlib.sha256()
        self._tokens = self._documents = self._ranges = self._untrained = 0
        grow(3 * HEAD)
        file.seek(HEAD)
        self._offsets.write(bytes(INDEX.itemsize))

    def add(self, documents: list[np.ndarray], records: list[int], masks: Sequence[np.ndarray | None] = ()) -> None:
        """Append documents, each between the BOS, if any, and the EOS.

        `masks` has an item for each document, or none. A document with a mask, which counts from its own first id,
        is stored as it is: a conversation brings its own beginning and end.
        """
        if not documents:
            return
        vocabulary = self._vocabulary
        opening = np.array([] if vocabulary.bos_id is None else [vocabulary.bos_id], vocabulary.dtype)
        closing = np.array([vocabulary.eos_id], vocabulary.dtype)
        lengths = np.fromiter(map(len, documents), INDEX, len(documents)) + len(opening) + 1
        masked = {index: mask for index, mask in enumerate(masks) if mask is not None}
        if masked:
            lengths[list(masked)] -= len(opening) + 1
            parts = [p for i, ids in enumerate(documents) for p in ([ids] if i in masked else [opening, ids, closing])]
        else:
            parts = [np.concatenate([closing, opening])] * (2 * len(documents) + 1)
            parts[1::2], parts[0], parts[-1] = documents, opening, closing
        ids = np.concatenate(parts, dtype=vocabulary.dtype, casting="unsafe")
        stops = self._tokens + lengths.cumsum()
        self._grow(ids.nbytes + 4 * lengths.nbytes)  # The index is written twice: spooled, then appended.
        self._file.write(ids.data)
        self._digest.update(ids.data)
        self._offsets.write(stops.astype(INDEX).data)
        self._records.write(np.array(records, INDEX).data)
        if masked:
            starts = (stops - lengths)[list(masked)].repeat(list(map(len, masked.values())))
            self._add_ranges(starts + np.concatenate(list(masked.values())))
        self._tokens += len(ids)
        self._documents += len(documents)

    def _add_ranges(self, borders: np.ndarray) -> None:
        self._grow(2 * INDEX.itemsize * len(borders))
        self._mask.write(borders.astype(INDEX).data)
        self._ranges += len(borders) // 2
        self._untrained += int((borders[1::2] - borders[::2]).sum())

    def append(self, folder: Path, entry: TokenFile) -> None:
        """Append all the documents of another token file."""
        layout, index_bytes = entry.layout, INDEX.itemsize * entry.document_count
        id_bytes = entry.token_count * np.dtype(self._vocabulary.dtype).itemsize
        self._grow(id_bytes + 4 * index_bytes)
        with (folder / entry.path).open("rb") as file:
            for chunk in read_range(file, layout.tokens, id_bytes):
                self._file.write(chunk)
                self._digest.update(chunk)
            for chunk in read_range(file, layout.offsets + INDEX.itemsize, index_bytes):
                self._offsets.write((self._tokens + np.frombuffer(chunk, INDEX)).astype(INDEX).data)
            self._records.writelines(read_range(file, layout.records, index_bytes))
            place = mask_range(entry)
            for chunk in read_range(file, place.start, place.stop - place.start):
                self._add_ranges(self._tokens + np.frombuffer(chunk, INDEX))
        self._tokens += entry.token_count
        self._documents += entry.document_count

    def finish(self, path: str) -> TokenFile:
        """Append the index and put the HDF5 metadata in front. `path` is the name to record for the file."""
        with tempfile.NamedTemporaryFile() as model:
            try:
                tokens, *places = self._lay_out(model.name)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                problem = f"the temporary folder {tempfile.gettempdir()} is full"
                raise CorpusError(problem, "free some space there, or set TMPDIR to another folder") from None
            head, size = model.read(HEAD), os.fstat(model.fileno()).st_size
        id_bytes = self._tokens * np.dtype(self._vocabulary.dtype).itemsize
        if tokens != HEAD or size > HEAD + id_bytes + 2 * INDEX.itemsize * (self._documents + self._ranges) + HEAD:
            raise RuntimeError("this HDF5 library lays files out in a way that corpus does not know")
        for spool, start in zip((self._offsets, self._records, self._mask), places):
            spool.seek(0)
            self._file.seek(start)
            shutil.copyfileobj(spool, self._file)
        self._file.truncate(size)
        self._file.seek(0)
        self._file.write(head)
        layout = Layout(size, tokens, places[0], places[1], "", places[2] if self._ranges else None)
        mask = Mask(self._ranges, self._untrained) if self._ranges else None
        entry = TokenFile(path, self._tokens, self._documents, self._digest.hexdigest(), "", layout, mask)
        index, rest = _other_hashes(self._file, entry, id_bytes)
        return replace(entry, index_sha256=index, layout=replace(layout, sha256=rest))

    def _lay_out(self, path: str) -> list[int]:
        """Have HDF5 make a sparse file with arrays of these sizes, and return their places."""
        import h5py

        places = []
        arrays: list[tuple[str, Any, int]] = [
            ("tokens", self._vocabulary.dtype, self._tokens),
            ("offsets", INDEX, self._documents + 1),
            ("records", INDEX, self._documents),
            *([("mask", INDEX, 2 * self._ranges)] if self._ranges else []),
        ]
        with h5py.File(
            path, "w", locking=False, meta_block_size=HEAD, alignment_threshold=1, alignment_interval=8
        ) as hdf5:
            hdf5.attrs["version"] = MASKED_VERSION if self._ranges else VERSION
            hdf5.attrs["token_count"] = self._tokens
            hdf5.attrs["document_count"] = self._documents
            hdf5.attrs["sha256"] = np.bytes_(self._digest.hexdigest())
            for name, dtype, length in arrays:
                properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
                properties.set_obj_track_times(False)
                kind, space = h5py.h5t.py_create(np.dtype(dtype)), h5py.h5s.create_simple((length,))
                dataset = h5py.h5d.create(hdf5.id, name.encode(), kind, space, properties)
                places.append(dataset.get_offset() if length else HEAD)
        return places


@contextmanager
def token_writer(
    destination: Path, vocabulary: Vocabulary, grow: Callable[[int], None] = lambda _: None
) -> Iterator[TokenWriter]:
    with atomic_file(destination) as file, ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile(dir=destination.parent)) for _ in range(3)]
        yield TokenWriter(file, spools, vocabulary, grow)


def mask_range(entry: TokenFile) -> slice:
    """The bytes of the file that hold its mask. They are none if every id is trained."""
    start = entry.layout.mask or 0
    return slice(start, start + 2 * INDEX.itemsize * (entry.mask.ranges if entry.mask else 0))


def untrained(mask: np.ndarray, start: int, stop: int) -> np.ndarray:
    """For each id of a file from `start` to `stop`, whether its mask leaves it out of training."""
    return mask.searchsorted(np.arange(start, stop), "right") % 2 == 1


def _other_hashes(file: BinaryIO, entry: TokenFile, id_bytes: int) -> tuple[str, str]:
    layout, size, mask = entry.layout, INDEX.itemsize * entry.document_count, mask_range(entry)
    arrays = (layout.offsets, size + INDEX.itemsize), (layout.records, size), (mask.start, mask.stop - mask.start)
    rest = digest_ranges(file, (0, HEAD), (HEAD + id_bytes, layout.file_bytes - HEAD - id_bytes))
    return digest_ranges(file, *arrays).hexdigest(), rest.hexdigest()


def is_intact(folder: Path, entry: TokenFile, vocabulary: Vocabulary) -> bool:
    """Whether every byte of the file is what its entry vouches for."""
    layout, id_bytes = entry.layout, entry.token_count * np.dtype(vocabulary.dtype).itemsize
    try:
        with (folder / entry.path).open("rb") as file:
            return (
                os.fstat(file.fileno()).st_size == layout.file_bytes
                and layout.tokens == HEAD
                and digest_ranges(file, (HEAD, id_bytes)).hexdigest() == entry.sha256
                and _other_hashes(file, entry, id_bytes) == (entry.index_sha256, layout.sha256)
            )
    except FileNotFoundError:
        return False
