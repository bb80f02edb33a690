"""What `explain` and `show` say of a document."""

from typing import Any

from msgspec import Struct


class Failure(Struct, frozen=True):
    """A step of the filter that refuses a document."""

    rule: str
    value: float | str | None
    limit: float | str | None
    entry: str | None = None  # What a block list says, unless the file has changed since.


class Explanation(Struct, kw_only=True):
    document: str
    source: str
    verdict: str  # kept, restored, filtered, duplicate, contaminated, removed_by_hand, or skipped
    excerpt: str = ""
    reason: str | None = None  # Why a record was skipped, or the rule that removed a document.
    value: float | str | None = None
    limit: float | str | None = None
    entry: str | None = None
    also_fails: list[Failure] = []  # The other rules; for a restored document, all of them.
    removed_by_hand: bool = False  # A stage's verdict, if there is one, comes first.
    keeper: str | None = None
    keeper_removed_by_hand: bool = False
    similarity: float | None = None
    jaccard: float | None = None
    item: str | None = None
    shared_words: str | None = None  # With the item, unless its evaluation set has changed since.
    diff: list[str] = []
    displaced_count: int = 0
    displaced: list[tuple[str, float]] = []


class Cut(Struct, frozen=True):
    text: str
    rule: str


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
