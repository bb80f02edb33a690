"""The words that a contaminated document shares with an item of an evaluation set."""

from pathlib import Path

import numpy as np

from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.net.remote import SourceFile, unique_names
from corpus_cli.stages.dedup.contamination import items_of
from corpus_cli.stages.dedup.shingles import Hashes, shingles_of, word_table, words_of
from corpus_cli.stages.dedup.text_kernels import UNSPACED


def _runs(path: Path, item: int, width: int) -> np.ndarray:
    """The hashes of the runs that begin in an item. In plain text they go on into the next lines."""
    for numbers, words in items_of(path):
        if len(own := np.flatnonzero(numbers == item)):
            end = words.ends[words.ends.searchsorted(own[-1], "right")]
            values = words.values[own[0] : min(own[-1] + width, end)].copy()
            return shingles_of(Hashes(values, np.array([len(values)])), width).values
    return np.empty(0, np.uint64)


def _word_spans(text: str) -> tuple[np.ndarray, np.ndarray]:
    entries = word_table(False)[np.frombuffer(text.encode("utf-32-le"), "<u4")]
    is_word, is_spaced = entries > 0, (entries > 0) & (entries < UNSPACED)
    is_joined = is_spaced[:-1] & is_spaced[1:]
    starts, lasts = is_word & ~np.append(False, is_joined), is_word & ~np.append(is_joined, False)
    return np.flatnonzero(starts), np.flatnonzero(lasts) + 1


def shared_words(judged: DedupManifest, item: str, text: str) -> str | None:
    """The first shared run, as far as it goes and as the document spells it. None if the set is no longer as it was."""
    name, _, number = item.rpartition(":")
    names = unique_names([SourceFile(stored.path) for stored in judged.evaluation_sets])
    stored, width = dict(zip(names, judged.evaluation_sets)).get(name), judged.settings.decontaminate_width
    if not (stored and stored.is_intact(Path())):
        return None
    runs = shingles_of(words_of([text.encode()]), width).values
    is_shared = np.isin(runs, _runs(Path(stored.path), int(number), width))
    starts, ends = _word_spans(text)
    if not is_shared.any() or len(starts) < width:
        return None
    first = int(is_shared.argmax())
    count = int(np.append(is_shared[first:], False).argmin())
    return text[starts[first] : ends[first + count + width - 2]]
