"""The checksums beside a token file, by which any stretch of it is checked without reading the rest.

The file is cut every `BLOCK` bytes, and each cut, the first and the last included, has an entry. It holds the CRC-32 of
all the bytes before the cut, so any run of blocks is checked by one call and the two entries at its ends. It also says
how many documents end before the cut, how many ids of the next lie before it, and how many borders of the mask do, so
that a reader need not search for them.

The CRC is stored XORed with those counts and with a key that is made from the manifest's hashes. So a damaged entry
fails as damaged data does, and so does another token file that comes with checksums of its own.
"""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32

from corpus_cli.core import token_files
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_file, fingerprint, read_range
from corpus_cli.core.manifest import TokenFile, Vocabulary

VERSION = 1
BLOCK = 1024  # Bytes. A reader fetches one block more than it needs, on average.
SUFFIX = ".sums"
MAGIC = b"corpus sums %d\n\0\0" % VERSION
HEADER_BYTES = len(MAGIC) + 32
WORD = np.dtype("<u4")
CRC, DOCUMENTS, IDS_BEGUN, MASK_BORDERS = range(4)  # An entry's words. Only a file with a mask has the last.
NO_DELIMITER = 2**32 - 1  # In place of IDS_BEGUN, in a file of which some document does not end with the EOS.
MAX_MAPPED = 1 << 23  # Ids.


class DamagedTokens(CorpusError):
    """No checksums can be made, as the token file is not the one that its manifest vouches for."""


def _key(file: TokenFile) -> bytes:
    return bytes.fromhex(fingerprint(VERSION, file.sha256, file.index_sha256, file.layout.sha256))


def header(file: TokenFile) -> bytes:
    return MAGIC + _key(file)


def key_word(file: TokenFile) -> int:
    return int.from_bytes(_key(file)[: WORD.itemsize], "little")


def entry_words(file: TokenFile) -> int:
    return 4 if file.mask else 3


def entry_offset(file: TokenFile, number: int) -> int:
    return HEADER_BYTES + number * entry_words(file) * WORD.itemsize


def size_of(file: TokenFile) -> int:
    """The entries are followed by the CRC-32 of all that comes before."""
    return entry_offset(file, -(-file.layout.file_bytes // BLOCK) + 1) + WORD.itemsize


def matches(blocks: bytes, first: tuple[int, ...], last: tuple[int, ...], key: int) -> bool:
    """Whether these are the bytes between two entries. `key` is the file's `key_word`."""
    before = after = key
    for word in first:
        before ^= word
    for word in last:
        after ^= word
    return crc32(blocks, before) == after


def _is_delimited(path: Path, file: TokenFile, vocabulary: Vocabulary, offsets: np.ndarray) -> bool:
    """Whether every document ends with the EOS. Mapped pages count as a job's memory, so it maps a piece at a time."""
    for start in range(0, file.token_count, MAX_MAPPED):
        stop = min(start + MAX_MAPPED, file.token_count)
        place = file.layout.tokens + start * np.dtype(vocabulary.dtype).itemsize
        ids = np.memmap(path, vocabulary.dtype, "r", place, stop - start)
        ends = offsets[slice(*offsets.searchsorted([start, stop], "right"))]
        if (ids.take(ends - 1 - start, mode="clip") != vocabulary.eos_id).any():
            return False
    return True


def _entries(path: Path, file: TokenFile, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    layout, width, key = file.layout, np.dtype(vocabulary.dtype).itemsize, key_word(file)
    offsets = np.memmap(path, token_files.INDEX, "r", layout.offsets, file.document_count + 1)
    masks = [np.memmap(path, token_files.INDEX, "r", layout.mask or 0, 2 * file.mask.ranges)] if file.mask else []
    is_delimited = _is_delimited(path, file, vocabulary, offsets)
    crc, done, crcs = 0, 0, [0]
    with path.open("rb") as stream:
        for chunk in read_range(stream, 0, layout.file_bytes):
            running = [crc]  # `map` takes each block's starting value from the list that it fills.
            running.extend(map(crc32, iter(partial(io.BytesIO(chunk).read, BLOCK), b""), running))
            crc, crcs = running[-1], crcs + running[1:]
            cuts = ((np.arange(done, done + len(crcs)) * BLOCK - layout.tokens) // width).clip(0, file.token_count)
            ended = offsets[1:].searchsorted(cuts, "right")
            begun = cuts - offsets[ended] if is_delimited else np.full_like(cuts, NO_DELIMITER)
            counts = [ended, begun, *(mask.searchsorted(cuts, "right") for mask in masks)]
            entries = np.column_stack([crcs, *counts])
            entries[:, CRC] = np.bitwise_xor.reduce(entries, axis=1) ^ key
            yield entries.astype(WORD)
            done, crcs = done + len(crcs), []


def write(root: Path, file: TokenFile, vocabulary: Vocabulary, destination: Path, is_hashed: bool = False) -> None:
    """Make a token file's checksums. They take their name only if the file then matches its manifest's hashes.

    `is_hashed` says that the caller has just hashed the file, as it wrote or checked it.
    """
    path = root / file.path
    damage = DamagedTokens(f"{path} {'has changed: it does not match its manifest' if path.exists() else 'is missing'}")
    if not path.exists() or path.stat().st_size != file.layout.file_bytes:
        raise damage
    with atomic_file(destination) as output:
        output.write(header(file))
        crc = crc32(header(file))
        for entries in map(np.ndarray.tobytes, _entries(path, file, vocabulary)):
            output.write(entries)
            crc = crc32(entries, crc)
        output.write(crc.to_bytes(WORD.itemsize, "little"))
        if not is_hashed and not token_files.is_intact(root, file, vocabulary):
            raise damage


def is_intact(path: Path, file: TokenFile) -> bool:
    """Whether the file at `path` is whole, and holds the checksums of this token file."""
    try:
        with path.open("rb") as stream:
            if stream.read(HEADER_BYTES) != header(file):
                return False
            crc = 0
            for chunk in read_range(stream, 0, size_of(file) - WORD.itemsize):
                crc = crc32(chunk, crc)
            return stream.read(WORD.itemsize + 1) == crc.to_bytes(WORD.itemsize, "little")
    except (FileNotFoundError, IsADirectoryError):
        return False


def path_of(root: Path, file: TokenFile) -> Path:
    return root / f"{file.path}{SUFFIX}"


def ensure(root: Path, file: TokenFile, vocabulary: Vocabulary, is_hashed: bool = False) -> None:
    """Write the checksums beside a token file, unless sound ones are there."""
    if not is_intact(path_of(root, file), file):
        write(root, file, vocabulary, path_of(root, file), is_hashed)
