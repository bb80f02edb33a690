"""Search texts for a phrase or a regular expression, in time that is linear in their length."""

import heapq
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import msgspec
import numpy as np

from corpus_cli.core.edits import read_blocks
from corpus_cli.core.errors import Flag, UsageError
from corpus_cli.core.passes import Documents, Unquote, with_cuts
from corpus_cli.core.settings import require
from corpus_cli.core.shards import Shard
from corpus_cli.core.text import utf8
from corpus_cli.core.text.records import Utf8
from corpus_cli.stages.looking.selection import among, joined

EXCERPT, BEFORE = 160, 50  # Characters: in all, and in front of the match.


@dataclass(frozen=True)
class Pattern:
    """A plain phrase is left to Python, which spares importing pyarrow. The rest goes to pyarrow's RE2."""

    text: str
    is_regex: bool
    ignore_case: bool

    def check(self) -> None:
        flag = Flag("regex" if self.is_regex else "text")
        require(bool(self.text), (flag, " is empty"))
        require(self.text.encode(errors="replace").decode() == self.text, (flag, " is not valid UTF-8"))
        if self.is_regex or self.ignore_case:
            import pyarrow as pa

            try:
                self.matching(Documents([1], ["-"]))
            except pa.ArrowInvalid as error:
                fix = "the syntax is RE2's, which has no look-around and no back-references"
                raise UsageError((flag, f" {self.text[:200]!r} is refused ({str(error)[:200]})"), fix) from None

    def matching(self, batch: Documents) -> list[int]:
        """The indices of the documents that match."""
        if self.is_regex or self.ignore_case:
            import pyarrow as pa
            import pyarrow.compute as pc

            text, ends = batch.utf8 or utf8.encoded(batch.texts)
            texts = pa.LargeStringArray.from_buffers(len(ends), pa.py_buffer(np.append(0, ends)), pa.py_buffer(text))
            match = pc.match_substring_regex if self.is_regex else pc.match_substring
            return pc.indices_nonzero(match(texts, self.text, ignore_case=self.ignore_case)).to_pylist()
        if not batch.utf8:
            return [index for index, text in enumerate(batch.texts) if self.text in text]
        find, phrase = batch.utf8.text.tobytes().find, self.text.encode()
        spans = pairwise([0, *batch.utf8.ends.tolist()])
        return [index for index, (start, end) in enumerate(spans) if find(phrase, start, end) >= 0]

    def position(self, text: str) -> int:
        """Where the first match begins in a text that has one."""
        if not (self.is_regex or self.ignore_case):
            return text.find(self.text)
        import pyarrow as pa
        import pyarrow.compute as pc

        find = pc.find_substring_regex if self.is_regex else pc.find_substring
        try:
            offset = find(pa.array([text], pa.large_string()), self.text, ignore_case=self.ignore_case)[0].as_py()
        except pa.ArrowInvalid:  # pyarrow puts the pattern in brackets, which an open \Q swallows.
            return 0
        return len(text.encode()[:offset].decode(errors="ignore"))


def _with_low_escapes(data: bytes, ends: np.ndarray) -> set[int]:
    """The strings that may have an escape from \\u0000 to \\u0fff.

    Such an escape has either `\\u` or `u0` at an even offset, and comparing the data as pairs of bytes is several times
    as fast as searching it.
    """
    pairs = np.frombuffer(data, "<u2", len(data) // 2)
    first, second = np.frombuffer(b"\\uu0", "<u2")
    return set(ends.searchsorted(2 * np.flatnonzero((pairs == first) | (pairs == second)), "right").tolist())


def _sieve(phrase: str) -> Unquote | None:
    """Decodes only the JSON strings that may hold a phrase, and gives an empty text for the others.

    Decoding is half the cost of reading. A piece of the phrase that JSON has no short escape for stands in a string
    as it is, unless the string has a \\u escape for such a character.
    """
    piece = max(re.split(r'["\\/\x00-\x1f\x7f]', phrase), key=len).encode()
    escape = re.compile(rb"\\u00[2-7]" if piece.isascii() else rb"\\u").search
    decode = msgspec.json.Decoder(str).decode

    def unquote(values: list[msgspec.Raw]) -> Utf8 | None:
        data, ends = b"".join(values), np.fromiter(map(len, values), np.int64, len(values)).cumsum()
        suspects = _with_low_escapes(data, ends) if piece.isascii() else range(len(values))
        try:
            texts = [
                decode(value) if data.find(piece, *span) >= 0 or (index in suspects and escape(data, *span)) else ""
                for index, (value, span) in enumerate(zip(values, pairwise([0, *ends.tolist()])))
            ]
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        return None if any(map(str.isspace, texts)) else utf8.encoded(texts)

    return unquote if piece else None


def _matching(batch: Documents, patterns: list[Pattern]) -> np.ndarray:
    indices = set.intersection(*(set(pattern.matching(batch)) for pattern in patterns))
    return np.array([batch.numbers[index] for index in sorted(indices)], np.int64)


def _edited(shard: Shard, patterns: list[Pattern]) -> tuple[np.ndarray, np.ndarray]:
    """The records whose text the filter edited, and those of them that now match."""
    edited, matches = [], []
    if shard.edits:
        with (shard.root / shard.edits.file.path).open("rb") as file:
            for block in read_blocks(file):
                edited.append(block.records.copy())
                batch = with_cuts(shard, Documents(block.records.tolist(), [], None, block.texts))
                matches.append(_matching(batch, patterns))
    return joined(edited), joined(matches)


def search(shard: Shard, patterns: list[Pattern]) -> Iterator[np.ndarray]:
    """The records of the shard's current documents that match every pattern, a batch at a time."""
    shard.check(whole=False)
    if shard.edits and shard.edits.is_complete:  # Any `unquote` leaves the stored texts as bytes.
        yield from (_matching(batch, patterns) for batch in shard.documents(unquote=lambda _: None))
        return
    # The edits are searched apart, so that the raw shard can be sieved. A sieve tells no bad record from a document,
    # so its counts are not those of other passes. It seeks no line feed, so it misses nothing that a cut joins.
    edited, matches = _edited(shard, patterns)
    sieve = next((_sieve(each.text) for each in patterns if not (each.is_regex or each.ignore_case)), None)
    if len(matches):
        matches = matches[~among(matches, np.fromiter(shard.gone(), np.int64))]
    unedited = replace(shard, edits=None, counts=None, removed=tuple(heapq.merge(shard.removed, edited.tolist())))
    for batch in unedited.documents(unquote=sieve):
        passed, matches = np.split(matches, [matches.searchsorted(batch.numbers[-1])])
        yield np.sort(np.append(_matching(batch, patterns), passed))
    yield matches


def excerpt(text: str, patterns: list[Pattern]) -> str:
    """One line from around the first match, or else from the start."""
    start = max(0, patterns[0].position(text) - BEFORE) if patterns else 0
    return "…" * bool(start) + " ".join(text[start : start + EXCERPT].split()) + "…" * (len(text) > start + EXCERPT)


def texts_of(shard: Shard, records: Collection[int]) -> Iterator[tuple[int, str]]:
    """These documents as they are now, removed or not. The shard is read as far as the last."""
    shard.check(whole=False)
    last = max(records)
    for batch in shard.unjudged().documents():
        yield from (pair for pair in zip(batch.numbers, batch.texts) if pair[0] in records)
        if batch.numbers[-1] >= last:
            break
