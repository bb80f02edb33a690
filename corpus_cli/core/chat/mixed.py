"""Encode a batch in which any document may be a conversation. Plain text imports nothing of the templates."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from corpus_cli.core import engines
from corpus_cli.core.chat.conversation import Conversation
from corpus_cli.core.manifest import Vocabulary

if TYPE_CHECKING:
    from corpus_cli.core.chat.encoding import ChatEncoder


class DocumentEncoder:
    """For the shard of this name. `template` is called at the first conversation, for the copy of the template."""

    def __init__(
        self, folder: Path, vocabulary: Vocabulary, engine: str, shard: str, template: Callable[[], Path]
    ) -> None:
        self._plain = engines.encoder(folder, vocabulary, engine, shard)
        self._arguments, self._template = (vocabulary, engine, shard), template

    @cached_property
    def _chat(self) -> "ChatEncoder":
        template = self._template()
        from corpus_cli.core.chat.encoding import ChatEncoder

        return ChatEncoder(template, *self._arguments)

    def __call__(self, texts: list[str], numbers: Sequence[int]) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
        """The ids and the masks, as `TokenWriter.add` takes them."""
        if Conversation not in map(type, texts):
            return self._plain(texts, numbers), []
        chats = [i for i, text in enumerate(texts) if isinstance(text, Conversation)]
        others = [i for i, text in enumerate(texts) if not isinstance(text, Conversation)]
        encoded: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}
        encoded.update(
            zip(chats, self._chat([cast(Conversation, texts[i]) for i in chats], [numbers[i] for i in chats]))
        )
        for i, ids in zip(others, self._plain([texts[i] for i in others], [numbers[i] for i in others])):
            encoded[i] = ids, None
        return [encoded[i][0] for i in range(len(texts))], [encoded[i][1] for i in range(len(texts))]
