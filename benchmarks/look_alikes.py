"""Dedup of one-line documents that resemble many others, in memory and past it."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Data, afresh, best, figure

SMALL, LARGE, SHARD = 500_000, 5_000_000, 50_000
WORDS, BLANKS, FAMILY, ENDING = 24, 2, 100, 10


def write_lines(folder: Path, documents: int, is_one_form: bool = False) -> Path:
    """Each line is a template with two of its words replaced. A template's hundred lines lie all over the corpus.

    With `is_one_form`, all templates also end alike, so that paths of buckets join every line to every other.
    """
    rng = np.random.default_rng(0)
    lexicon = rng.integers(97, 123, (1 << 16, 6), np.uint8)
    lexicon[:, -1] = ord(" ")
    templates = rng.integers(len(lexicon), size=(documents // FAMILY, WORDS))
    if is_one_form:
        templates[:, -ENDING:] = templates[0, -ENDING:]
    for first in range(0, documents, SHARD):
        words = templates[rng.integers(len(templates), size=SHARD)]
        for _ in range(BLANKS):
            words[np.arange(SHARD), rng.integers(WORDS, size=SHARD)] = rng.integers(len(lexicon), size=SHARD)
        texts = lexicon[words].reshape(SHARD, -1).view(f"S{6 * WORDS}").ravel().tolist()
        (folder / f"{first:09}.jsonl").write_bytes(b"".join(b'{"text": "%b"}\n' % text for text in texts))
    return folder


def look_alikes(data: Data) -> None:
    """Lines of 24 words in families of 100, with one worker. The default --memory holds a fifth of 5 million."""
    for kind, is_one_form in (("separate families", False), ("families that end alike", True)):
        folders = [write_lines(data.scratch(), documents, is_one_form) for documents in (SMALL, LARGE)]
        workspaces = [data.downloaded([folder]) for folder in folders]
        small, large = best(*(partial(afresh, "dedup", root, "--workers", 1) for root in workspaces), rounds=2)
        for folder in folders + workspaces:
            shutil.rmtree(folder)
        figure(f"500,000 in {kind}", small.cpu, "CPU s")
        figure("5 million", large.cpu, "CPU s")
        figure("  against 500,000", large.cpu / small.cpu, "times", most=12)
        figure("  removed", large.output["removed"])
        figure("  peak memory", large.mib, "MiB", most=2048)
