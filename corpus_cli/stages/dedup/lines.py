"""For --passages: hash each shard's long lines once. Signing does it on its way, if it has to read the shard anyway."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct

from corpus_cli.core.chat.conversation import Conversation
from corpus_cli.core.files import fingerprint
from corpus_cli.core.manifest import Counts, Stored
from corpus_cli.core.memory import room_for_utf8
from corpus_cli.core.passes import Documents
from corpus_cli.core.settings import PASSAGE_WIDTH, DedupSettings
from corpus_cli.core.shards import READER_VERSION, Shard
from corpus_cli.core.tables import stored_file
from corpus_cli.core.text.records import Utf8
from corpus_cli.core.text.utf8 import encoded
from corpus_cli.stages.dedup.line_kernels import NEVER_CUT, hash_lines
from corpus_cli.stages.dedup.shingles import word_table
from corpus_cli.stages.dedup.unquoting import unquote
from corpus_cli.stages.parts import Parts
from corpus_cli.stages.shard_tasks import ShardTask

VERSION = 1
# `may_lose` is the most bytes that the line's document can lose and stay. `high` and `low` are the line's hash.
LINE = np.dtype(
    [("record", "<u4"), ("start", "<u4"), ("length", "<u4"), ("may_lose", "<u4"), ("high", "<u8"), ("low", "<u8")]
)


class HashedLines(Struct, frozen=True):
    counts: Counts
    lines: Stored


@dataclass(frozen=True)
class LineHashing(ShardTask[HashedLines]):
    step, receipt, checks_when_reused = "hash lines", HashedLines, False
    width: int
    keep_symbols: bool

    @staticmethod
    def of(settings: DedupSettings) -> "LineHashing | None":
        width = settings.passage_width or PASSAGE_WIDTH
        return LineHashing(width, settings.keep_symbols) if settings.passages else None

    @property
    def suffix(self) -> str:
        """It tells these lines from those of other settings, also beside a part's signatures."""
        return f".{VERSION}-{self.width}.lines"

    def receipt_path(self, shard: Shard) -> Path:
        key = fingerprint("lines", VERSION, READER_VERSION, *shard.identity, self.width, self.keep_symbols)[:24]
        return shard.root / "dedup" / "lines" / f"{key}.json"

    def rows(self, shard: Shard, batch: Documents, texts: Utf8) -> memoryview:
        records, most = np.array(batch.numbers, np.uint32), len(texts.text) // (self.width + 1) + len(texts.ends)
        with room_for_utf8(shard.raw.name, batch.numbers, texts.ends, LINE.itemsize / (self.width + 1)):
            rows = np.empty(most, LINE)
        rows = rows[: hash_lines(*texts, records, word_table(self.keep_symbols), self.width, rows.view(np.uint64))]
        if whole := [number for number, text in zip(batch.numbers, batch.texts) if isinstance(text, Conversation)]:
            rows["may_lose"][np.isin(rows["record"], whole)] = NEVER_CUT
        return rows.view(np.uint8).data

    def make(self, shard: Shard, receipt_path: Path) -> HashedLines:
        with stored_file(shard.root, receipt_path.with_suffix(self.suffix)) as lines:
            for batch in (documents := shard.held().documents(unquote=unquote)):
                lines.write(self.rows(shard, batch, batch.utf8 or encoded(batch.texts)))
        return HashedLines(documents.counts, lines.stored)

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[HashedLines]) -> HashedLines:
        with stored_file(shard.root, receipt_path.with_suffix(self.suffix)) as lines:
            for part in parts:
                lines.append(shard.root / part.lines.path)
        return HashedLines(parts.counts, lines.stored)

    def is_intact(self, root: Path, receipt: HashedLines) -> bool:
        return receipt.lines.is_intact(root)
