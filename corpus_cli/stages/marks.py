"""Notice a text that is many documents in one, by the EOS strings that it spells out."""

import shlex

from msgspec import Struct

from corpus_cli.core.passes import Documents
from corpus_cli.core.settings import DEFAULT_SUBSET
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Progress

USUAL_MARK = "<|endoftext|>"  # Text files have it, whatever the tokenizer.
MANY_MARKS = 3
FIRST_RECORDS, LONG_TEXT = 100, 1 << 20  # Only these are searched. A file that needs a separator is one or the other.


class Marks(Struct, frozen=True, order=True):
    """The document that spells out a mark between documents most often."""

    count: int = 0
    record: int = 0
    mark: str = ""


def most_marks(batch: Documents, eos_token: str) -> Marks:
    found = (
        Marks(text.count(mark), number, mark)
        for mark in {eos_token, USUAL_MARK}
        for number, text in zip(batch.numbers, batch.texts)
        if (number <= FIRST_RECORDS or len(text) >= LONG_TEXT) and mark[0] in text
    )
    return max(found, default=Marks())


def advise_on_marks(shards: list[Shard], found: list[Marks], progress: Progress) -> None:
    shard, marks = max(zip(shards, found), key=lambda pair: pair[1].count)
    if marks.count >= MANY_MARKS:
        subset = f" --subset {shard.raw.subset}" * (shard.raw.subset != DEFAULT_SUBSET)
        progress(
            f"{shard.raw.name}:{marks.record} holds the string {marks.mark} {marks.count:,} times. It is tokenized as "
            "text, and ends no document. To split plain text there, run "
            f"`corpus download{subset} --separator {shlex.quote(marks.mark)}`."
        )
