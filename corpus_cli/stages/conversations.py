"""What `tokenize` does about conversations, besides encoding them: it finds their template, and accounts for them.

No manifest says which shards hold conversations, and plain text must need no template. So the start of each subset is
looked at, and a task that meets a conversation elsewhere raises `NeedsTemplate`.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct

from corpus_cli.core.chat.conversation import Conversation
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import Stored, Vocabulary
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Progress, advancing, silent


class NeedsTemplate(CorpusError):
    """Its `file` is the name of the subset."""


class Tally(Struct, frozen=True):
    conversations: int = 0
    unanswered: int = 0  # Those in which nothing is trained.
    first: int = 0  # The record of the first of these.

    def __add__(self, later: "Tally") -> "Tally":
        counts = self.conversations + later.conversations, self.unanswered + later.unanswered
        return Tally(*counts, self.first or later.first)


def tally_of(numbers: Sequence[int], documents: list[np.ndarray], masks: list[np.ndarray | None]) -> Tally:
    chats = [(number, mask[1] == len(ids)) for number, ids, mask in zip(numbers, documents, masks) if mask is not None]
    unanswered = [number for number, is_all_masked in chats if is_all_masked]
    return Tally(len(chats), len(unanswered), next(iter(unanswered), 0))


def subsets_that_open_with_one(shards: list[Shard]) -> frozenset[str]:
    found = set()
    for subset, shard in {shard.raw.subset: shard for shard in reversed(shards) if not shard.raw.extractor}.items():
        with suppress(CorpusError, OSError), advancing(silent):  # Its task will meet the same fault, and explain it.
            shard.check() if shard.kept else shard.check_edits()
            if (batch := next(iter(shard.documents()), None)) and Conversation in map(type, batch.texts):
                found.add(subset)
    return frozenset(found)


def checked_template(folder: Path, vocabulary: Vocabulary, choice: str | None) -> Stored:
    """The template's copy in the workspace. One that cannot serve is refused before any task begins."""
    from corpus_cli.core.chat.encoding import prepared
    from corpus_cli.core.chat.templates import find_template

    copy = find_template(folder, vocabulary, choice)
    prepared(folder / copy.path, vocabulary)
    return Stored(f"{folder.name}/{copy.path}", copy.sha256)


def account_for(shards: list[Shard], tallies: list[Tally], progress: Progress) -> None:
    total = sum(tallies, Tally())
    first = next((f"{shard.raw.name}:{tally.first}" for shard, tally in zip(shards, tallies) if tally.first), "")
    if total.unanswered == total.conversations:
        raise CorpusError(
            f"no conversation has a turn of the assistant's, so nothing of them would be trained (see {first})",
            "give the model's messages the role 'assistant'",
        )
    progress(
        f"{total.conversations:,} documents are conversations. They begin and end as the chat template writes them, "
        "and only the assistant's turns are trained."
    )
    if total.unanswered:
        progress(f"{total.unanswered:,} of them, such as {first}, have no such turn, so nothing of them is trained.")
