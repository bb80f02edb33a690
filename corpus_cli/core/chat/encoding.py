"""From a written conversation to its ids and its mask.

The text is encoded whole, since cutting it would change its ids. The template's special tokens must become their ids,
while the same strings in a message stay text. So each of the template's is replaced by a stand-in, a token that only
our copy of the tokenizer has, and gets its own id back afterwards.

Not every engine says where a token lies in the text. The border of a turn is found by encoding the text from the last
special token up to that border, which is usually just the assistant's header.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from corpus_cli.core import engines
from corpus_cli.core.chat.conversation import Conversation
from corpus_cli.core.chat.templates import DEFAULT, TOOL_USE, ChatTemplate, Special
from corpus_cli.core.chat.turns import Writer, any_of
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint, write_bytes
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.settings import MIB
from corpus_cli.core.vocabulary import BYTES, copy_path, has_copy, read_spec

MAX_HEADER = 200  # Characters. The ids of a shorter text before a border are remembered.
MAX_REMEMBERED = 4096
MAX_REREAD = 256 * MIB  # Characters that are encoded again to find one conversation's borders.
_PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "description": "d",
            "parameters": {"type": "object", "properties": {}, "required": []},
        },
    }
]


def _stand_in(special: Special) -> str:
    """One for each way in which a token is matched, since some take the white space beside them."""
    return f"<|{fingerprint('stand-in', replace(special, id=0))[:12]}|>"


class _Text(NamedTuple):
    """A conversation as it is encoded."""

    text: str
    specials: list[int]  # The id of each stand-in.
    borders: list[tuple[int, str]]  # The stand-ins before each border, and the text from the last of them on.


class Prepared:
    """A template, compiled and probed, with the tokenizer that has the stand-ins."""

    def __init__(self, template: Path, vocabulary: Vocabulary) -> None:
        self._template = chat = msgspec.json.decode(template.read_bytes(), type=ChatTemplate)
        self._writers = {DEFAULT: Writer(chat.templates[DEFAULT], chat.variables, chat.specials)}
        self._split = re.compile(f"({any_of(chat.specials)})").split
        self._stand_ins = {text: _stand_in(special) for text, special in chat.specials.items()}
        self._ids = {text: special.id for text, special in chat.specials.items() if special.id < vocabulary.size}
        self.folder, self.vocabulary, self._is_checked = template.parent / ".chat", vocabulary, False
        self.lengths = np.ones(vocabulary.size, np.int64)  # Of each token, as the vocabulary spells it.
        if vocabulary.sha256 != BYTES:
            self._add_stand_ins(copy_path(template.parent, vocabulary).read_bytes())

    def _add_stand_ins(self, data: bytes) -> None:
        ids = read_spec(self.vocabulary.source, data)[0]
        self.lengths[list(ids.values())] = [1 if token.startswith("<0x") else len(token) for token in ids]
        spec = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        ways = {_stand_in(special): special for special in self._template.specials.values()}
        added = msgspec.json.decode(spec.get("added_tokens", b"null")) or []
        for number, (text, special) in enumerate(sorted(ways.items()), self.vocabulary.size):
            added.append(asdict(special) | {"id": number, "content": text, "special": False})
        self._data = msgspec.json.encode(spec | {"added_tokens": added})
        sha256, size = hashlib.sha256(self._data).hexdigest(), self.vocabulary.size + len(ways)
        self.vocabulary = replace(self.vocabulary, sha256=sha256, size=size)

    def encoder(self, engine: str, shard: str) -> Callable[[list[str], Sequence[int]], list[np.ndarray]]:
        if self.vocabulary.sha256 == BYTES:
            return _bytes
        path = copy_path(self.folder, self.vocabulary)
        if not (path.exists() if self._is_checked else has_copy(self.folder, self.vocabulary)):
            write_bytes(path, self._data)
        self._is_checked = True
        if engine == "gigatoken" and not engines.IS_FAST:  # It may run the tokenizer, and not its stand-ins.
            engine = engines.choose(self.folder, self.vocabulary, "auto").engine
        return engines.encoder(self.folder, self.vocabulary, engine, shard)

    def _writer(self, has_tools: bool) -> Writer:
        chat = self._template
        name = TOOL_USE if has_tools and TOOL_USE in chat.templates else DEFAULT
        if name not in self._writers:
            self._writers[name] = Writer(chat.templates[name], chat.variables, chat.specials, _PROBE_TOOLS)
        return self._writers[name]

    def text_of(self, conversation: Conversation) -> _Text:
        tools, messages = conversation.tools, conversation.messages
        written = self._writer(bool(tools)).write(messages, tools, len(conversation) + 64 * len(messages))
        texts, found, borders, tail, reread = [], [], [], "", 0
        for piece in written.pieces:
            parts = self._split(piece)
            found += (specials := parts[1::2])
            parts[1::2] = map(self._stand_ins.__getitem__, specials)
            if written.hidden:
                parts[::2] = map(written.revealed, parts[::2])
            texts += parts
            tail = parts[-2] + parts[-1] if specials else tail + parts[0]
            borders.append((len(found), tail))
            if (reread := reread + len(tail)) > MAX_REREAD + len(conversation):
                fix = "split it, or use a template that has them"
                raise CorpusError("it has too many turns for a template with no special tokens between them", fix)
        try:
            return _Text("".join(texts), list(map(self._ids.__getitem__, found)), borders[:-1])
        except KeyError as error:
            fix = "save the tokenizer anew with transformers' save_pretrained"
            raise CorpusError(f"the chat template writes {error}, which tokenizer.json does not list", fix) from None


prepared = lru_cache(maxsize=2)(Prepared)


def _bytes(texts: list[str], _: Sequence[int]) -> list[np.ndarray]:
    """The built-in tokenizer, with one stand-in. No UTF-8 has the byte 255."""
    stand_in = _stand_in(Special(0)).encode()
    arrays = [np.frombuffer(text.encode().replace(stand_in, b"\xff"), np.uint8).astype("<u2") for text in texts]
    return [np.where(ids == 255, 1 << 15, ids) for ids in arrays]


class ChatEncoder:
    """Encodes the conversations of the shard of this name. `template` is the copy that `find_template` keeps."""

    def __init__(self, template: Path, vocabulary: Vocabulary, engine: str, shard: str) -> None:
        self._prepared, self._size, self._shard = prepared(template, vocabulary), vocabulary.size, shard
        self._encode = self._prepared.encoder(engine, shard)
        self._headers: dict[str, np.ndarray] = {}

    def __call__(
        self, conversations: Sequence[Conversation], numbers: Sequence[int]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each one's ids, and the starts and stops of those that are not trained."""
        texts = []
        for conversation, number in zip(conversations, numbers):
            try:
                texts.append(self._prepared.text_of(conversation))
            except CorpusError as error:
                raise self._about(number, error) from None
        encoded = self._encode([text.text for text in texts], numbers)
        return list(map(self._finished, texts, encoded, numbers))

    def _about(self, number: int, error: CorpusError) -> CorpusError:
        fix = (error.fix, ", or " * bool(error.fix), "leave out such conversations")
        return CorpusError(error.problem, fix, file=f"{self._shard}:{number}")

    def _finished(self, text: _Text, ids: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
        places = (ids >= self._size).nonzero()[0]
        if len(places) != len(text.specials) or not len(ids):
            problem = "the tokenizer does not take the special tokens where the chat template writes them"
            raise self._about(number, CorpusError(problem, 'set their "normalized" and "single_word" to false'))
        # The first id follows another document, so it is never trained.
        starts, borders, last = [0, *places.tolist()], [0], 1
        for index, (count, tail) in enumerate(text.borders):
            position = starts[count] + self._count(tail, ids[starts[count] :], number, is_stop=index % 2 == 1)
            borders.append(last := max(last, position))
        borders.append(len(ids))
        mask = [border for pair in zip(borders[::2], borders[1::2]) if pair[0] < pair[1] for border in pair]
        ids = ids.copy()
        ids[places] = text.specials
        return ids, np.array(mask)

    def _count(self, tail: str, ids: np.ndarray, number: int, is_stop: bool) -> int:
        """How many of the ids spell `tail`. One that lies across its end belongs to the assistant's turn."""
        if (alone := self._headers.get(tail)) is None:
            [alone] = self._encode([tail], [number])
            if len(tail) <= MAX_HEADER and len(self._headers) < MAX_REMEMBERED:
                self._headers[tail] = alone
        if ids[: len(alone)].tobytes() == alone.tobytes():
            return len(alone)
        size = min(len(ids), len(alone))
        same = int(np.append(ids[:size] != alone[:size], True).argmax())
        # The last tokens are cut otherwise in the whole text. A stand-in spells nothing of a tail's end.
        lengths = self._prepared.lengths
        rest = int(lengths[alone[same:][alone[same:] < self._size]].sum())
        for token in ids[same : same + rest].tolist():
            if token >= self._size or rest <= 0 or (lengths[token] > rest and not is_stop):
                break
            same, rest = same + 1, rest - lengths[token]
        return same
