"""Token shards: HDF5 files whose arrays are contiguous, because chunked HDF5 cannot be memory-mapped."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_file, digest_ranges, read_range
from corpus_cli.core.manifest import Layout, TokenFile, Vocabulary

VERSION = 1
HEAD = 4096  # All HDF5 metadata fits in front of the ids.
INDEX = np.dtype("<i8")


class TokenWriter:
    """Streams documents into one token file. `grow` is told of each write before it happens."""

    def __init__(
        self, file: BinaryIO, offsets: BinaryIO, records: BinaryIO, vocabulary: Vocabulary, grow: Callable[[int], None]
    ) -> None:
        self._file, self._offsets, self._records = file, offsets, records
        self._vocabulary, self._grow = vocabulary, grow
        self._digest = hashlib.sha256()
        self._tokens = self._documents = 0
        grow(3 * HEAD)
        file.seek(HEAD)
        offsets.write(bytes(INDEX.itemsize))

    def add(self, documents: list[np.ndarray], records: list[int]) -> None:
        """Append documents, each between the BOS, if any, and the EOS."""
        if not documents:
            return
        vocabulary = self._vocabulary
        parts = [np.array([vocabulary.eos_id], vocabulary.dtype)] * (2 * len(documents))
        parts[::2] = documents
        opened = vocabulary.bos_id is not None
        if opened:
            parts = [np.array([vocabulary.eos_id, vocabulary.bos_id], vocabulary.dtype)] * (2 * len(documents) + 1)
            parts[1::2], parts[0], parts[-1] = documents, parts[0][1:], parts[0][:1]
        ids = np.concatenate(parts, dtype=vocabulary.dtype, casting="unsafe")
        lengths = np.fromiter(map(len, documents), INDEX, len(documents)) + 1 + opened
        self._grow(ids.nbytes + 4 * lengths.nbytes)  # The index is written twice: spooled, then appended.
        self._file.write(ids.data)
        self._digest.update(ids.data)
        self._offsets.write((self._tokens + lengths.cumsum()).astype(INDEX).data)
        self._records.write(np.array(records, INDEX).data)
        self._tokens += len(ids)
        self._documents += len(documents)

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
        self._tokens += entry.token_count
        self._documents += entry.document_count

    def finish(self, path: str) -> TokenFile:
        """Append the index and put the HDF5 metadata in front. `path` is the name to record for the file."""
        with tempfile.NamedTemporaryFile() as model:
            try:
                tokens, offsets, records = self._lay_out(model.name)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                problem = f"the temporary folder {tempfile.gettempdir()} is full"
                raise CorpusError(problem, "free some space there, or set TMPDIR to another folder") from None
            head, size = model.read(HEAD), os.fstat(model.fileno()).st_size
        id_bytes = self._tokens * np.dtype(self._vocabulary.dtype).itemsize
        if tokens != HEAD or size > HEAD + id_bytes + 2 * INDEX.itemsize * self._documents + HEAD:
            raise RuntimeError("this HDF5 library lays files out in a way that corpus does not know")
        for spool, start in ((self._offsets, offsets), (self._records, records)):
            spool.seek(0)
            self._file.seek(start)
            shutil.copyfileobj(spool, self._file)
        self._file.truncate(size)
        self._file.seek(0)
        self._file.write(head)
        index, rest = _other_hashes(self._file, size, id_bytes, offsets, records, self._documents)
        layout = Layout(size, tokens, offsets, records, rest)
        return TokenFile(path, self._tokens, self._documents, self._digest.hexdigest(), index, layout)

    def _lay_out(self, path: str) -> list[int]:
        """Have HDF5 make a sparse file with arrays of these sizes, and return their places."""
        import h5py

        places = []
        arrays = (
            ("tokens", self._vocabulary.dtype, self._tokens),
            ("offsets", INDEX, self._documents + 1),
            ("records", INDEX, self._documents),
        )
        with h5py.File(
            path, "w", locking=False, meta_block_size=HEAD, alignment_threshold=1, alignment_interval=8
        ) as hdf5:
            hdf5.attrs["version"] = VERSION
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
    with (
        atomic_file(destination) as file,
        tempfile.TemporaryFile(dir=destination.parent) as offsets,
        tempfile.TemporaryFile(dir=destination.parent) as records,
    ):
        yield TokenWriter(file, offsets, records, vocabulary, grow)


def _other_hashes(
    file: BinaryIO, file_bytes: int, id_bytes: int, offsets: int, records: int, documents: int
) -> tuple[str, str]:
    index = digest_ranges(file, (offsets, INDEX.itemsize * (documents + 1)), (records, INDEX.itemsize * documents))
    rest = digest_ranges(file, (0, HEAD), (HEAD + id_bytes, file_bytes - HEAD - id_bytes))
    return index.hexdigest(), rest.hexdigest()


def is_intact(folder: Path, entry: TokenFile, vocabulary: Vocabulary) -> bool:
    """Whether every byte of the file is what its entry vouches for."""
    layout, id_bytes = entry.layout, entry.token_count * np.dtype(vocabulary.dtype).itemsize
    try:
        with (folder / entry.path).open("rb") as file:
            return (
                os.fstat(file.fileno()).st_size == layout.file_bytes
                and layout.tokens == HEAD
                and digest_ranges(file, (HEAD, id_bytes)).hexdigest() == entry.sha256
                and _other_hashes(
                    file, layout.file_bytes, id_bytes, layout.offsets, layout.records, entry.document_count
                )
                == (entry.index_sha256, layout.sha256)
            )
    except FileNotFoundError:
        return False
