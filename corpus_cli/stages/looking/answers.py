"""What `explain` and `show` say of a document."""

from typing import Any

from msgspec import Struct


class Failure(Struct, frozen=True):
    """A step of the filter that refuses a document."""

    rule: str
    value: float | str | None
    limit: float | str | None
    entry: str | None = None  # What a block list says, unless the file has changed since.


class Cut(Struct, frozen=True, omit_defaults=True):
    text: str
    rule: str
    holder: str | None = None  # With the rule "passages": the first kept document that holds the line.


class Explanation(Struct, kw_only=True):
    document: str
    source: str
    verdict: str  # kept, restored, filtered, duplicate, contaminated, repeated_passages, removed_by_hand, skipped
    excerpt: str = ""
    reason: str | None = None  # Why a record was skipped, or the rule that removed a document.
    value: float | str | None = None
    limit: float | str | None = None
    entry: str | None = None
    also_fails: list[Failure] = []  # The other rules; for a restored document, all of them.
    removed_by_hand: bool = False  # A stage's verdict, if there is one, comes first.
    keeper: str | None = None
    keeper_removed_by_hand: bool = False
    keeper_removed_for_passages: bool = False
    similarity: float | None = None
    jaccard: float | None = None
    item: str | None = None
    shared_words: str | None = None  # With the item, unless its evaluation set has changed since.
    diff: list[str] = []
    displaced_count: int = 0
    displaced: list[tuple[str, float]] = []
    cut_count: int = 0  # Its lines that an earlier kept document holds.
    cut_share: float = 0.0  # Of its bytes.
    cuts: list[Cut] = []
    holds_for_count: int = 0  # The documents that lost lines of which it is the first holder.
    holds_for: list[tuple[str, int]] = []  # With how many each lost.


class Masked(Struct, frozen=True):
    text: str
    replacement: str


class Shown(Struct, kw_only=True):
    document: str
    source: str
    subset: str
    verdict: str
    reason: str | None  # The rule that removed it.
    keeper: str | None
    text: str
    fields: dict[str, Any]
    measures: dict[str, Any]
    cuts: list[Cut]
    masked: list[Masked]
    original: str | None  # The text as it came, if it was edited.
    messages: list[dict[str, Any]] | None = None  # Of a conversation, as they are now. `text` is what they say.
