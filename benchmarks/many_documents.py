"""Dedup of millions of short documents under --memory 1GiB, and of corpora that fall into huge buckets."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Data, afresh, best, figure

MILLION, SHARD, WORDS, FOOTER = 1_000_000, 250_000, 30, 24
FLAGS = ("--workers", 1, "--memory")


def _words(kind: str, numbers: np.ndarray) -> np.ndarray:
    """Each document's words. In a plain corpus every tenth is an earlier one, from anywhere, with its last word new."""
    seeds = np.repeat(numbers[:, None], WORDS, axis=1)
    if kind == "plain":
        planted = numbers % 10 == 9
        seeds[planted, :-1] = (np.random.default_rng(int(numbers[0])).integers(numbers[planted]) // 10 * 10)[:, None]
    else:
        seeds[:, 0 if kind == "copies" else WORDS - FOOTER :] = 0
    mixed = (seeds * WORDS + np.arange(WORDS) + 1).astype(np.uint64)
    for _ in range(3):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(48)).astype(np.intp)


def _workspace(data: Data, kind: str, documents: int) -> Path:
    lexicon = np.random.default_rng(0).integers(97, 123, (1 << 16, 7), np.uint8)
    lexicon[:, -1] = ord(" ")
    folder = data.scratch()
    for first in range(0, documents, SHARD):
        texts = lexicon[_words(kind, np.arange(first, first + SHARD))].reshape(SHARD, -1).view(f"S{7 * WORDS}").ravel()
        lines = (b'{"id": %d, "text": "%b"}\n' % pair for pair in enumerate(texts.tolist(), first))
        (folder / f"{first:09}.jsonl").write_bytes(b"".join(lines))
    workspace = data.downloaded([folder])
    shutil.rmtree(folder)  # The workspace has hard links.
    return workspace


@contextmanager
def _watch_disk(folder: Path) -> Iterator[list[int]]:
    """Samples of the bytes in use on the folder's file system, above what was in use at the start."""
    samples, stop, before = [0], threading.Event(), shutil.disk_usage(folder).used

    def sample() -> None:
        while not stop.wait(0.2):
            with suppress(OSError):
                samples.append(shutil.disk_usage(folder).used - before)

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    stop.set()


def millions(data: Data) -> None:
    """Documents of 30 words, one in ten a planted near-duplicate, with one worker."""
    kinds = ("plain", "copies", "footer")
    workspaces = [_workspace(data, kind, MILLION) for kind in kinds]
    plain, *huge = best(*(partial(afresh, "dedup", workspace, *FLAGS, "1GiB") for workspace in workspaces), rounds=2)
    for name, result in zip(("copies of one page", f"pages that share a footer of {FOOTER} words"), huge):
        figure(f"a million {name}, against a plain million", result.wall / plain.wall, "times", most=2)
        figure("  removed", result.output["removed"])
    for workspace in workspaces[1:]:
        shutil.rmtree(workspace)

    workspace = _workspace(data, "plain", 10 * MILLION)
    with _watch_disk(workspace) as samples:
        plain, large = best(
            *(partial(afresh, "dedup", w, *FLAGS, "1GiB") for w in (workspaces[0], workspace)), rounds=2
        )
    figure("1 million", plain.wall, "s")
    figure("  peak memory", plain.mib, "MiB", most=1536)
    lasting = sum(path.stat().st_size for path in (workspace / "dedup").rglob("*"))
    figure("10 million", large.wall, "s")
    figure("  against 1 million", large.wall / plain.wall, "times", most=13)
    figure("  the same in CPU time", large.cpu / plain.cpu, "times")
    figure("  peak memory", large.mib, "MiB", most=1536)
    figure("  removed, of 1,000,000 planted", large.output["removed"])
    figure("  disk a document, signatures that stay", lasting / 10 / MILLION, "bytes")
    figure("  disk a document, scratch at its peak", (max(samples) - lasting) / 10 / MILLION, "bytes")
    figure("  documents a second, on disk", 10 * MILLION / large.wall)
    roomy = afresh("dedup", workspace, *FLAGS, "16GiB")
    if roomy.output["manifest_sha256"] != large.output["manifest_sha256"]:
        raise SystemExit("the verdicts depend on --memory")
    figure("  documents a second, in memory (--memory 16GiB)", 10 * MILLION / roomy.wall)
    figure("  peak memory then", roomy.mib, "MiB")
    shutil.rmtree(workspace)
