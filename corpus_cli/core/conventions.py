"""How a tokenizer's own model begins and ends a text, so that a user who departs from it is told."""

from collections.abc import Container, Iterator
from typing import Any

from msgspec import Struct

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.manifest import Vocabulary

DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<EOS_TOKEN>", "<｜end▁of▁sentence｜>")
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<|end|>", "<|return|>", "<|END_OF_TURN_TOKEN|>")


class Conventions(Struct, frozen=True):
    eos_ends_turn: bool = False
    document_end: str | None = None  # A token of the vocabulary that usually ends documents.
    bos: str | None = None  # What the tokenizer puts before each text.
    unknown: bool = False  # The configs were out of reach.
    version: int = 1


def _opening_token(processor: dict[str, Any]) -> str | None:
    """What a tokenizer.json's post-processor puts first."""
    if "processors" in processor:
        return next(filter(None, map(_opening_token, processor["processors"])), None)
    if "cls" in processor:
        return processor["cls"][0]
    return (processor.get("single") or [{}])[0].get("SpecialToken", {}).get("id")


def conventions_of(eos: str, tokens: Container[str], post_processor: Any, config: dict[str, Any]) -> Conventions:
    """`config` is the tokenizer_config.json."""
    in_template = eos in str(config.get("chat_template", "")) and eos not in DOCUMENT_ENDS
    bos = _opening_token(post_processor or {}) or (config.get("add_bos_token") and config.get("bos_token")) or None
    return Conventions(
        eos in TURN_ENDS or in_template,
        next((token for token in DOCUMENT_ENDS if token in tokens), None),
        bos["content"] if isinstance(bos, dict) else bos,
    )


def departures(conventions: Conventions, vocabulary: Vocabulary, eos_was_given: bool) -> Iterator[CorpusError]:
    """Worded as errors are, so that the loader can spell their flags, but only to be shown."""
    if conventions.unknown:
        yield CorpusError(
            f"The stored copy of {vocabulary.source} is used, and its configs are out of reach, so it may lack "
            "tokens that they add",
            "run this again where they can be read",
        )
    if conventions.eos_ends_turn and not eos_was_given:
        likely = ("most likely " if conventions.document_end else "with ", Flag("eos_token", conventions.document_end))
        yield CorpusError(
            f"The EOS token {vocabulary.eos_token} ends a turn of a chat",
            ("to pretrain, give the token that ends a document, ", likely),
        )
    if conventions.bos and vocabulary.bos_id is None:
        yield CorpusError(
            f"In transformers this tokenizer puts {conventions.bos} before each text, and here nothing is put",
            ("to open each document with it, give ", Flag("bos_token", conventions.bos)),
        )
