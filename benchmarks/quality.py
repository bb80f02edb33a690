"""Judge any deduplicator by the exact Jaccard similarity of word shingles.

No MinHash and none of the product's code is involved, so every tool is held to the same independent answer.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import regex
import zstandard
from scipy import sparse

# The gap around the usual threshold of 0.8 forgives the sampling error of a MinHash.
RESEMBLES = 0.7
TWIN = 0.9
ROWS_PER_PRODUCT = 256

_CHARACTER = r"[\p{L}\p{N}\p{M}]"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
# In scripts written without spaces, each character is a word.
WORD = regex.compile(rf"[{_CHARACTER}--{_UNSPACED}]+|{_CHARACTER}", regex.VERSION1)


class Judge:
    """Finds every pair of similar documents once; scoring a set of kept ids then takes milliseconds.

    Time grows with the square of the number of documents that share boilerplate, and memory with the text.
    """

    def __init__(self, shards: list[Path], width: int = 5) -> None:
        self._ids: list[str] = []
        shingle_sets = []
        for name, text in _documents(shards):
            self._ids.append(name)
            shingle_sets.append(_shingles(text, width))
        if not self._ids or len(set(self._ids)) < len(self._ids):
            raise ValueError('scoring needs at least one document, and a different "id" on each')
        self._similarity = _similar_pairs(shingle_sets)

    def score(self, kept_ids: set[str]) -> dict[str, float]:
        """Wrongly removed: no kept document resembles it. Missed: kept, and so is its twin."""
        kept = np.array([name in kept_ids for name in self._ids])
        if strangers := len(kept_ids) - int(kept.sum()):
            raise ValueError(f"{strangers} kept ids are not in the shards; score against the shards the tool read")
        pairs = self._similarity
        nearest_kept = np.zeros(len(kept))
        for one, other in (pairs.row, pairs.col), (pairs.col, pairs.row):
            np.maximum.at(nearest_kept, one, pairs.data * kept[other])
        return {
            "documents": len(kept),
            "removed": int((~kept).sum()),
            "wrongly_removed_pct": _percent(nearest_kept[~kept] < RESEMBLES),
            "missed_pct": _percent(nearest_kept[kept] >= TWIN),
        }


def score(shards: list[Path], kept_ids: set[str], width: int = 5) -> dict[str, float]:
    """Score one deduplicator. For several on the same shards, keep a `Judge`."""
    return Judge(shards, width).score(kept_ids)


def _documents(shards: list[Path]) -> Iterator[tuple[str, str]]:
    for shard in shards:
        with zstandard.open(shard) if shard.suffix == ".zst" else shard.open("rb") as stream:
            for line in io.BufferedReader(stream):
                record = json.loads(line)
                yield str(record["id"]), record["text"]


def _shingles(text: str, width: int) -> np.ndarray:
    """Distinct 64-bit hashes. A short document is one shingle; a wordless one matches only identical text."""
    words = WORD.findall(text.lower()) or [text]
    windows = zip(*(words[start:] for start in range(min(width, len(words)))), strict=False)
    return np.fromiter(set(map(hash, windows)), np.int64)


def _similar_pairs(shingle_sets: list[np.ndarray]) -> sparse.coo_array:
    """The Jaccard similarity of each pair that reaches RESEMBLES, as a lower triangle."""
    sizes = np.array([len(shingles) for shingles in shingle_sets])
    columns = np.unique(np.concatenate(shingle_sets), return_inverse=True)[1]
    contains = sparse.csr_array((np.ones(len(columns), np.int32), columns, np.r_[0, sizes.cumsum()]))
    # A shingle that occurs once is in no intersection.
    contains = contains[:, np.bincount(columns) > 1]
    contained_in = contains.T.tocsr()
    blocks = []
    for start in range(0, len(sizes), ROWS_PER_PRODUCT):
        shared = (contains[start : start + ROWS_PER_PRODUCT] @ contained_in).tocoo()
        rows = shared.row + start
        jaccard = shared.data / (sizes[rows] + sizes[shared.col] - shared.data)
        wanted = (jaccard >= RESEMBLES) & (shared.col < rows)
        blocks.append(sparse.coo_array((jaccard[wanted], (shared.row[wanted], shared.col[wanted])), shared.shape))
    return sparse.vstack(blocks, format="coo")


def _percent(flags: np.ndarray) -> float:
    return round(100 * float(flags.mean()), 2) if len(flags) else 0.0
