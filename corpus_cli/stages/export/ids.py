"""Token ids as one flat file for each split: nanoGPT's .bin, and Megatron's .bin with its .idx."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from corpus_cli.core import token_files
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import atomic_path, read_range
from corpus_cli.core.manifest import TokenFile, TokenizeManifest
from corpus_cli.core.tasks import Progress, ticker
from corpus_cli.core.workspace import Workspace

MEGATRON_TYPES = {2: 8, 4: 4}  # Its codes for uint16 and int32, by their width.
PIECE = 1 << 17


def _lengths(workspace: Workspace, files: list[TokenFile]) -> Iterator[np.ndarray]:
    for file in files:
        for first in range(0, file.document_count, PIECE):
            count, place = min(PIECE, file.document_count - first) + 1, file.layout.offsets + 8 * first
            yield np.diff(np.fromfile(workspace.root / file.path, token_files.INDEX, count, offset=place))


def _write_index(index: BinaryIO, workspace: Workspace, files: list[TokenFile], width: int) -> None:
    """One sequence for each document: their lengths, their places in bytes, and each document's first sequence."""
    documents, position = sum(file.document_count for file in files), 0
    index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_TYPES[width], documents, documents + 1))
    index.writelines(lengths.astype("<i4").data for lengths in _lengths(workspace, files))
    for lengths in _lengths(workspace, files):
        index.write(((position + lengths.cumsum() - lengths) * width).astype("<i8").data)
        position += int(lengths.sum())
    for first in range(0, documents + 1, PIECE):
        index.write(np.arange(first, min(first + PIECE, documents + 1), dtype="<i8").data)


def stored_ids(workspace: Workspace, manifest: TokenizeManifest, split: str) -> Iterator[bytes]:
    """The bytes of all the ids of a split, in chunks."""
    width = np.dtype(manifest.vocabulary.dtype).itemsize
    for file in manifest.files(split):
        if not token_files.is_intact(workspace.root, file, manifest.vocabulary):
            raise CorpusError(f"{workspace.root / file.path} has changed or is missing; run `corpus tokenize`")
        with (workspace.root / file.path).open("rb") as source:
            yield from read_range(source, file.layout.tokens, file.token_count * width)


def export_ids(
    workspace: Workspace, manifest: TokenizeManifest, splits: dict[str, Path], indexed: bool, progress: Progress
) -> list[Path]:
    width, written = np.dtype(manifest.vocabulary.dtype).itemsize, []
    if not indexed and width != 2:
        raise CorpusError(
            f"nanoGPT reads 16-bit ids, and {manifest.vocabulary.source} has {manifest.vocabulary.size:,} tokens; "
            "use --format megatron, whose .bin is the same stream in 32 bits"
        )
    tick = ticker(progress, "export", manifest.tokens * width)
    # No file takes its name until all are written, so a full disk leaves an earlier export whole.
    with ExitStack() as renames:
        for split, path in splits.items():
            # They are renamed in reverse, the index after its ids.
            index = renames.enter_context(atomic_path(path.with_suffix(".idx"))) if indexed else None
            with renames.enter_context(atomic_path(path)).open("wb") as output:
                for chunk in stored_ids(workspace, manifest, split):
                    tick(output.write(chunk))
            if index:
                with index.open("wb") as output:
                    _write_index(output, workspace, manifest.files(split), width)
            written += [path, path.with_suffix(".idx")] if indexed else [path]
        for path in splits.values():
            path.with_suffix(".idx").unlink(missing_ok=True)  # An old index must never meet new ids.
    return written
