"""Token ids as llm.c and modded-nanogpt read them: many files, each with a header of 256 int32."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from corpus_cli.core.files import atomic_path
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.tasks import Progress, ticker
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.export.ids import stored_ids

# In a file, as in theirs. The header counts in an int32, and modded-nanogpt pins a whole file.
MAX_TOKENS = 100_000_000
HEADERS = {2: (20240520, 1), 4: (20240801, 7)}  # The magic number and the version, by the width of an id.
HEADER_LENGTH = 256


def files_of(manifest: TokenizeManifest, split: str, path: Path) -> dict[Path, int]:
    """Each file's count of ids. They are even, because llm.c refuses a last file that is smaller than a batch."""
    total = sum(file.token_count for file in manifest.files(split))
    count = -(-total // MAX_TOKENS)
    return {path.with_stem(f"{path.stem}_{i:06}"): total // count + (i < total % count) for i in range(count)}


def _pieces(chunks: Iterator[bytes], sizes: list[int]) -> Iterator[Iterator[bytes]]:
    """The stream, cut into runs of so many bytes. Each run is read before the next is asked for."""
    rest = b""

    def run(size: int) -> Iterator[bytes]:
        nonlocal rest
        while size:
            chunk = rest or next(chunks)
            piece, rest = chunk[:size], chunk[size:]
            size -= len(piece)
            yield piece

    return map(run, sizes)


def export_llmc(
    workspace: Workspace, manifest: TokenizeManifest, splits: dict[str, dict[Path, int]], progress: Progress
) -> list[Path]:
    width = np.dtype(manifest.vocabulary.dtype).itemsize
    if width != 2:
        progress(
            f"{manifest.vocabulary.source} needs 32-bit ids, so the files have the header of llm.c's Llama 3 trainer. "
            "Its GPT-2 trainers and modded-nanogpt read only 16-bit ids."
        )
    tick = ticker(progress, "export", manifest.tokens * width)
    with ExitStack() as renames:  # No file takes its name until all are written.
        for split, files in splits.items():
            runs = _pieces(stored_ids(workspace, manifest, split), [count * width for count in files.values()])
            for (path, count), run in zip(files.items(), runs):
                with renames.enter_context(atomic_path(path)).open("wb") as output:
                    output.write(np.array([*HEADERS[width], count] + [0] * (HEADER_LENGTH - 3), "<i4").data)
                    for piece in run:
                        tick(output.write(piece))
    return [path for files in splits.values() for path in files]
