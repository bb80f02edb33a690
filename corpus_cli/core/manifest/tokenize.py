"""What `tokenize` made: a token file for each shard, and another for its validation documents."""

from typing import Any, ClassVar

from msgspec.structs import replace

from corpus_cli.core.manifest.base import Counts, InSubset, Manifest, Stored, TokenFile, Vocabulary, Vouched
from corpus_cli.core.settings import DEFAULT_SUBSET, TokenizeSettings, always


class TokenShard(InSubset, frozen=True):
    name: str
    source: str
    counts: Counts
    train: TokenFile
    validation: TokenFile | None = always(None)

    @property
    def files(self) -> list[TokenFile]:
        return [self.train, self.validation] if self.validation else [self.train]

    def ledger(self) -> dict[str, int]:
        lines = self.counts.ledger() | {"tokens": sum(file.token_count for file in self.files)}
        if held_out := self.validation:
            lines |= {"validation_documents": held_out.document_count, "validation_tokens": held_out.token_count}
        return lines


class TokenizeManifest(Manifest, frozen=True, kw_only=True):
    stage: ClassVar[str] = "tokenize"
    settings: TokenizeSettings
    vocabulary: Vocabulary
    skipped: Stored | None  # Only where this is the first stage that reads the shards.
    overrides: str | None = None  # The hash of the documents that were removed by hand, or restored past a filter.
    template: Stored | None = None  # The copy of the chat template, if any document is a conversation.
    shards: list[TokenShard]

    def files(self, split: str, subset: str | None = None) -> list[TokenFile]:
        shards = (shard for shard in self.shards if subset in (None, shard.subset))
        return [file for shard in shards if (file := getattr(shard, split))]

    @property
    def documents(self) -> int:
        return sum(file.document_count for shard in self.shards for file in shard.files)

    @property
    def tokens(self) -> int:
        return sum(file.token_count for shard in self.shards for file in shard.files)

    @property
    def has_masks(self) -> bool:
        return any(file.mask for shard in self.shards for file in shard.files)

    @property
    def needs_version(self) -> int:
        has_subsets = any(shard.subset != DEFAULT_SUBSET for shard in self.shards)
        return 2 if self.overrides or has_subsets or self.has_masks or self.settings.chat_template else 1

    def vouched(self) -> list[Vouched]:
        files = [(file, self.vocabulary) for shard in self.shards for file in shard.files]
        return [*files, self.vocabulary, *filter(None, [self.skipped, self.template])]

    def pinned(self) -> dict[str, Any]:
        settings = replace(self.settings, tokenizer=self.vocabulary.source, eos_token=self.vocabulary.eos_token)
        if settings.engine == "auto":  # A lock is the same from any environment, and earlier releases can read it.
            settings = replace(settings, engine="tokenizers")
        template = {"chat_template_sha256": self.template.sha256} if self.template else {}
        return {"tokenize": settings, "tokenizer_sha256": self.vocabulary.sha256, **template}
