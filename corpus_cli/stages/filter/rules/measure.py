"""Every measure of a batch of documents, and their text after C4's edit. The kernels count, and this module divides."""

import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from corpus_cli.core.text.records import Utf8
from corpus_cli.stages import kernels
from corpus_cli.stages.filter.rules.c4_kernels import EDIT_COUNTS, edit_lines
from corpus_cli.stages.filter.rules.characters import character_classes
from corpus_cli.stages.filter.rules.line_kernels import (
    FILLED_LINES,
    LINES,
    MARK_COUNTS,
    PARAGRAPHS,
    PIECE_COUNTS,
    count_marks,
    count_pieces,
)
from corpus_cli.stages.filter.rules.ngram_kernels import NGRAM_COUNTS, count_ngrams, count_stop_words
from corpus_cli.stages.filter.rules.table import LINE_RULES, Measuring
from corpus_cli.stages.filter.rules.text_kernels import PADDING
from corpus_cli.stages.filter.rules.word_kernels import MAX_RUN, WORD_COUNTS, count_words
from corpus_cli.stages.kernels import I64, U32, U64

# Of one document, the words that are searched for repeats, and the different lines that are remembered. It bounds
# the tables at about 100 MB.
MAX_REMEMBERED = 2**21
_SALT = secrets.randbits(63) | 1

Columns = dict[str, np.ndarray]


class Measured(NamedTuple):
    columns: Columns  # Those of `Measuring.columns`, each int64 or float64.
    texts: Utf8  # After C4's edit, which may leave a document empty.
    changed: np.ndarray  # Whether the edit changed each document.


def measure(texts: Utf8, measuring: Measuring) -> Measured:
    """Measure documents. A document's results do not depend on the others in its batch."""
    columns: Columns = {}
    changed = np.zeros(len(texts.ends), bool)
    if not measuring.families:
        return Measured(columns, texts, changed)
    padded = _padded(texts)
    words, hashes, lengths = _words(padded, MAX_REMEMBERED if "gopher" in measuring.families else 0)
    if "gopher" in measuring.families:
        columns |= _gopher(padded, words, hashes, lengths, measuring.stop_words)
    if "c4" in measuring.families:
        counts, edited, *difference = _edit(padded, measuring, np.empty(0, np.int64))
        texts, changed = Utf8(edited.text[: _size(edited)], edited.ends), counts["changed"].astype(bool)
        lost, gained = (_words(lines, 0)[0] for lines in difference)
        columns |= counts | {name: words[name] - lost[name] + gained[name] for name in ("words", "sentences")}
        if "fineweb" in measuring.families:
            columns |= _fineweb(edited, columns["words"])
    return Measured({name: columns[name] for name in measuring.columns}, texts, changed)


def cuts(text: str, measuring: Measuring) -> list[tuple[str, str]]:
    """Each piece that C4 cuts from a document, in order, and the name of the line rule that cuts it."""
    if "c4" not in measuring.families:
        return []
    padded, names = _encoded([text]), list(LINE_RULES)
    counts, *_ = _edit(padded, measuring, np.empty(0, np.int64))
    spans = np.empty(3 * sum(counts[f"cut_{name}"][0] for name in names), np.int64)
    _edit(padded, measuring, spans)
    return [(padded.text[start:end].tobytes().decode(), names[rule]) for start, end, rule in spans.reshape(-1, 3)]


def preload(measuring: Measuring) -> None:
    """Load or compile the kernels that `measure` will need, so that forked workers need not."""
    if "gopher" in measuring.families:
        kernels.preload(count_words, count_ngrams, count_stop_words, count_marks, count_pieces)
    if "c4" in measuring.families:
        kernels.preload(edit_lines, count_words)
    character_classes()


def _gopher(texts: Utf8, words: Columns, hashes: U64, lengths: U32, stop_words: tuple[str, ...]) -> Columns:
    marks = _counted(count_marks, MARK_COUNTS, texts, *texts, character_classes())
    paragraphs, lines = _pieces(texts, PARAGRAPHS), _pieces(texts, LINES)
    chars, hashed = marks["chars"], words["hashed_words"]

    most = int(hashed.max(initial=0))
    tables = _slots(most), np.empty(most, np.uint64), np.empty(4 * most, np.uint32)
    ngrams = _counted(count_ngrams, NGRAM_COUNTS, texts, hashes, lengths, hashed, _SALT, *tables)
    searched_chars = chars * _ratio(hashed, words["words"])

    wanted = _stop_word_hashes(stop_words)
    tables = _slots(16 * len(wanted)), wanted, np.zeros(len(wanted), np.int64)
    return {
        "chars": chars,
        "dup_para_frac": _ratio(paragraphs["repeats"], paragraphs["pieces"]),
        "dup_para_char_frac": _ratio(paragraphs["repeated_chars"], chars),
        "dup_line_frac": _ratio(lines["repeats"], lines["pieces"]),
        "dup_line_char_frac": _ratio(lines["repeated_chars"], chars),
        **{f"{name}_frac": _ratio(count, searched_chars) for name, count in ngrams.items()},
        "content_words": words["content_words"],
        "mean_word_length": _ratio(words["content_chars"], words["content_words"]),
        "hash_ratio": _ratio(marks["hashes"], words["words"]),
        "ellipsis_ratio": _ratio(marks["ellipses"], words["words"]),
        "bullet_line_frac": _ratio(marks["bullet_lines"], marks["lines"]),
        "ellipsis_line_frac": _ratio(marks["ellipsis_lines"], marks["lines"]),
        "alpha_word_frac": _ratio(words["alpha_words"], words["words"]),
        **_counted(count_stop_words, ["stop_words"], texts, hashes, hashed, _SALT, *tables),
    }


def _fineweb(texts: Utf8, words: I64) -> Columns:
    lines = _pieces(texts, FILLED_LINES)
    return {
        "kept_lines": lines["pieces"],
        "line_punct_ratio": _ratio(lines["ended"], lines["pieces"]),
        "short_line_ratio": _ratio(lines["short"], lines["pieces"]),
        "char_dup_ratio": _ratio(lines["repeated_chars"], lines["chars"]),
        "list_ratio": _ratio(lines["line_feeds"], words),
    }


def _edit(texts: Utf8, measuring: Measuring, spans: I64) -> tuple[Columns, Utf8, Utf8, Utf8]:
    """The counts, the edited texts, the lines lost and the lines gained."""
    settings = np.array([dict(measuring.line_rules).get(name, 0) for name in LINE_RULES], np.int64)
    room = len(texts.text) + len(texts.ends)  # A document's last line gains a line feed.
    outputs = edited, lost, gained = [np.empty(room, np.uint8) for _ in range(3)]
    counts = _counted(edit_lines, EDIT_COUNTS, texts, *texts, character_classes(), settings, *outputs, spans)
    return counts, Utf8(edited, counts["end"]), Utf8(lost, counts["lost_end"]), Utf8(gained, counts["gained_end"])


def _words(texts: Utf8, max_hashed: int) -> tuple[Columns, U64, U32]:
    room = np.minimum(np.diff(texts.ends, prepend=0), max_hashed).sum()  # Every byte may be a word.
    hashes, lengths = np.empty(room, np.uint64), np.empty(room, np.uint32)
    arguments = character_classes(), max_hashed, hashes, lengths, np.empty(4 * (MAX_RUN + 1), np.int64)
    return _counted(count_words, WORD_COUNTS, texts, *texts, *arguments), hashes, lengths


def _pieces(texts: Utf8, way: int) -> Columns:
    most = min(int(np.diff(texts.ends, prepend=0).max(initial=0)) + 1, MAX_REMEMBERED)
    tables = _slots(most), np.empty(most, np.uint64)
    return _counted(count_pieces, PIECE_COUNTS, texts, *texts, character_classes(), way, _SALT, *tables)


@lru_cache(16)
def _stop_word_hashes(stop_words: tuple[str, ...]) -> U64:
    """One that splits into several words equals no word of any text, and is left out."""
    words, hashes, _ = _words(_encoded(stop_words), 1)
    return hashes[: words["hashed_words"].sum()][words["words"][words["words"] > 0] == 1]


def _counted(count: Callable[..., None], names: Sequence[str], texts: Utf8, *arguments: Any) -> Columns:
    """Run a kernel whose last argument takes a row of counts for each document."""
    counts = np.zeros((len(texts.ends), len(names)), np.int64)
    count(*arguments, counts.reshape(-1))
    return dict(zip(names, counts.T.copy()))


def _slots(keys: int) -> U32:
    """Room for a hash table that so many keys fill by half at most."""
    return np.empty(max(16, 4 * keys), np.uint32)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)


def _size(texts: Utf8) -> int:
    return int(texts.ends[-1]) if len(texts.ends) else 0


def _padded(texts: Utf8) -> Utf8:
    ends = np.array(texts.ends, np.int64)
    if (np.diff(ends, prepend=0) < 0).any() or _size(texts) > len(texts.text):
        raise ValueError("the ends of the texts must rise, and lie within the array")
    return Utf8(np.concatenate([texts.text[: _size(texts)], np.zeros(PADDING, np.uint8)]), ends)


def _encoded(texts: Sequence[str]) -> Utf8:
    encoded = [text.encode() for text in texts]
    return _padded(Utf8(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([len(each) for each in encoded])))
