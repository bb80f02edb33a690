"""For --decontaminate: find the documents that share a run of words with an item of an evaluation set."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, sha256_of
from corpus_cli.core.manifest import Counts, DedupManifest, Stored
from corpus_cli.core.net.remote import SourceFile, unique_names
from corpus_cli.core.settings import DedupSettings, ReadSettings
from corpus_cli.core.shards import READER_VERSION, Shard
from corpus_cli.core.tables import stored_file
from corpus_cli.core.tasks import Executor, Progress
from corpus_cli.core.text import documents
from corpus_cli.core.text.compression import decompressed
from corpus_cli.core.text.detect import detect
from corpus_cli.core.text.records import EVERY_FIELD, Request
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import signatures, text_kernels
from corpus_cli.stages.dedup.shingles import Hashes, shingles_of, word_table, words_of
from corpus_cli.stages.dedup.spills import read_spill, write_spill
from corpus_cli.stages.kernels import preload
from corpus_cli.stages.parts import Parts
from corpus_cli.stages.shard_tasks import ShardTask, run_on_shards


@dataclass(frozen=True)
class Screening:
    """For each shard, a file with one int64 a document: 0 if it is clean, else the item's set and record."""

    names: list[str]
    hits: list[Path]

    def read(self, index: int, skip: int, count: int) -> np.ndarray:
        return np.fromfile(self.hits[index], "<i8", count, offset=8 * skip)

    def item(self, hit: int) -> str:
        return f"{self.names[hit >> 32]}:{hit & 0xFFFFFFFF}"


def evaluation_sets(settings: DedupSettings) -> list[Stored]:
    sets = []
    for name in settings.decontaminate:
        if not Path(name).is_file():
            raise CorpusError(f"there is no evaluation set at {name}; check --decontaminate, or use --no-decontaminate")
        sets.append(Stored(name, str(sha256_of(Path(name)))))
    return sets


def require_same_sets(dedup: DedupManifest) -> None:
    for now, then in zip(evaluation_sets(dedup.settings), dedup.evaluation_sets):
        if now.sha256 != then.sha256:
            raise CorpusError(f"the evaluation set {now.path} has changed since the last dedup; run `corpus dedup`")


def items_of(path: Path) -> Iterator[tuple[Any, Hashes]]:
    """The words of each item, with its number. A record is all its strings. In plain text, each line has a number."""

    def refuse(record: int, reason: str) -> None:
        if reason != "blank":
            raise CorpusError(f"{path}, record {record}: {reason}; an evaluation set is JSONL, Parquet or UTF-8 text")

    with path.open("rb") as file:
        is_text = detect(decompressed(file, str(path))[0], str(path)) == "text"
    request = Request(str(path), ReadSettings(text_field=EVERY_FIELD))
    for numbers, texts, *_ in documents.Reader(request, refuse).read(path):
        if is_text:
            table = word_table(False)
            lines = {n: line for n, line in enumerate(texts[0].split("\n"), 1) if any(table[ord(c)] for c in line)}
            words = words_of([line.encode() for line in lines.values()])
            # Runs go on across lines, since an item may be wrapped.
            yield np.repeat(list(lines), np.diff(words.ends, prepend=0)), Hashes(words.values, words.ends[-1:].copy())
        else:
            words = words_of(list(map(str.encode, texts)))
            yield np.repeat(numbers, np.diff(words.ends, prepend=0)), words


def _write_runs(path: Path, sets: list[Stored], width: int, progress: Progress) -> None:
    runs, items = [], []
    for index, stored in enumerate(sets):
        short = found = 0
        for numbers, words in items_of(Path(stored.path)):
            sizes = np.diff(words.ends, prepend=0)
            begins_run = np.repeat(words.ends, sizes) - np.arange(len(numbers)) >= width
            values = shingles_of(words, width).values[np.repeat(sizes >= width, np.maximum(sizes - width + 1, 1))]
            runs.append(values)
            items.append(index << 32 | numbers[begins_run].astype(np.int64))
            short, found = short + int((sizes < width).sum()), found + len(values)
        if not found:
            raise CorpusError(f"{stored.path} has no item of {width} words or more; lower --decontaminate-width")
        if short:
            progress(f"{stored.path}: {short:,} items have under {width} words, and so match nothing.")
    known, first = np.unique(np.concatenate(runs), return_index=True)
    bits = len(known).bit_length() + 1
    starts = np.append(0, np.bincount((known >> np.uint64(64 - bits)).astype(np.int64), minlength=1 << bits).cumsum())
    for name, array in (("known", known), ("items", np.concatenate(items)[first]), ("starts", starts)):
        with write_spill(path / name) as spill:
            spill.write(array)


class Hits(Stored, frozen=True):
    counts: Counts | None = None  # Release 0.1.0 stored none.


@dataclass(frozen=True)
class Screen(ShardTask[Hits]):
    step, receipt, checks_when_reused = "screen", Hits, False
    sets: list[Stored]
    width: int
    scratch: Path = Path()  # Where `make` finds the sets' runs of words.

    def receipt_path(self, shard: Shard) -> Path:
        hashes = [stored.sha256 for stored in self.sets]
        key = fingerprint(signatures.VERSION, READER_VERSION, *shard.identity, hashes, self.width)[:24]
        return shard.root / "dedup" / "contamination" / f"{key}.json"

    def make(self, shard: Shard, receipt_path: Path) -> Hits:
        scratch = self.scratch
        known = read_spill(scratch / "known", np.uint64)
        items, starts = (read_spill(scratch / name, np.int64) for name in ("items", "starts"))
        shift = 65 - (len(starts) - 1).bit_length()
        with stored_file(shard.root, receipt_path.with_suffix(".hits")) as hits:
            for batch in (screened := shard.held().documents()):
                runs = shingles_of(words_of(list(map(str.encode, batch.texts))), self.width)
                found = np.empty(len(batch.texts), np.int64)
                text_kernels.first_shared(*runs, len(found), known, starts, shift, found)
                hits.write(np.where(found < 0, 0, items[found]).astype("<i8").data)
        return Hits(hits.stored.path, hits.stored.sha256, screened.counts)

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[Hits]) -> Hits:
        with stored_file(shard.root, receipt_path.with_suffix(".hits")) as hits:
            for part in parts:
                hits.append(shard.root / part.path)
        return Hits(hits.stored.path, hits.stored.sha256, parts.counts)

    def is_intact(self, root: Path, receipt: Hits) -> bool:
        return receipt.is_intact(root)

    def agrees(self, receipt: Hits, entry: object) -> bool:
        return True  # It holds nothing but the hash of its file.


def screen_shards(
    workspace: Workspace, shards: list[Shard], sets: list[Stored], width: int, executor: Executor, progress: Progress
) -> Screening | None:
    if not sets:
        return None
    _write_runs(workspace.scratch, sets, width, progress)
    preload(text_kernels.first_shared)
    screen = Screen(sets, width, workspace.scratch)
    hits, _ = run_on_shards(screen, shards, executor, progress, workspace.remembered(DedupManifest))
    names = unique_names([SourceFile(stored.path) for stored in sets])
    return Screening(names, [workspace.root / stored.path for stored in hits])
