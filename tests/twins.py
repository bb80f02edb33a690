"""Plain Python twins of dedup, and the corpora and shortcuts that its tests share."""

import csv
import random
from fractions import Fraction

import numpy as np
import regex

from corpus_cli.core.settings import DedupSettings, DownloadSettings
from corpus_cli.core.tasks import SERIAL, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import dedup
from corpus_cli.stages.dedup.shingles import shingles_of, signatures_of, words_of
from corpus_cli.stages.download import download
from tests.support import prose, write_shards

LETTER = r"[\p{L}\p{N}\p{M}]"
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
WORD = regex.compile(rf"(?V1)[{LETTER}&&{UNSPACED}]|[{LETTER}--{UNSPACED}]+")
SYMBOL = regex.compile(rf"{WORD.pattern}|[\p{{P}}\p{{S}}]")


def words(text, keep_symbols=False):
    found = (SYMBOL if keep_symbols else WORD).findall(text)
    return ["".join(c.lower()[0] for c in word).replace("ς", "σ") for word in found]


def runs(text, width):
    found = words(text) or [text]
    return [tuple(found[i : i + width]) for i in range(max(1, len(found) - width + 1))]


def true_jaccard(first, second, width=5):
    left, right = set(runs(first, width)), set(runs(second, width))
    return Fraction(len(left & right), len(left | right))


def signatures(texts, width=5, size=128):
    return signatures_of(shingles_of(words_of([text.encode() for text in texts]), width), size)


def brute_force(texts, shingle_width=5, threshold=0.8, num_perm=128, exact=False, **_):
    """The rule with no bands: for each removed document, every earlier keeper that removes it, and how alike."""
    signed, kept, removed = signatures(texts, shingle_width, num_perm), [], {}
    for i, text in enumerate(texts):
        shares = (signed[kept] == signed[i]).mean(axis=1)
        near = {kept[k]: shares[k] for k in np.flatnonzero(shares >= threshold)}
        if exact:
            near = {k: true for k in near if (true := float(true_jaccard(texts[k], text, shingle_width))) >= threshold}
        if near:
            removed[i] = near
        else:
            kept.append(i)
    return removed


def edited(text, rng, edits):
    parts = text.split(" ") if " " in text else list(text)
    for _ in range(edits):
        parts[rng.randrange(len(parts))] = f"edit{rng.randrange(10**6)}"
    return (" " if " " in text else "").join(parts)


def families(seed, documents):
    """Prose, short, wordless and unspaced documents, with copies, and edits of edits on both sides of the threshold."""
    rng = random.Random(seed)
    texts = prose(seed, documents // 4, (40, 160)) + prose(seed + 1, 10, (1, 4)) + ["!!!", "?!", "!!! ", "🙂"]
    texts += ["".join(chr(rng.randint(0x4E00, 0x4FFF)) for _ in range(150)) for _ in range(5)]
    while len(texts) < documents:
        texts.append(edited(rng.choice(texts), rng, rng.choice([0, 0, 1, 1, 2, 3, 5])))
    rng.shuffle(texts)
    return texts


def fetched(folder, shards, name="data"):
    workspace = Workspace(folder / name)
    download(workspace, DownloadSettings(tuple(map(str, write_shards(folder / "source", shards)))))
    return workspace


def judge(workspace, executor=SERIAL, progress=silent, **settings):
    return dedup(workspace, DedupSettings(**settings), executor, progress)


def tombstones(workspace):
    with (workspace.manifests / "tombstones.csv").open(newline="") as table:
        return {row["document"]: row for row in csv.DictReader(table)}


def names(shards):
    return [f"part-{i:03}.jsonl:{record}" for i, texts in enumerate(shards) for record in range(1, len(texts) + 1)]
