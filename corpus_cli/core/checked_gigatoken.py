"""gigatoken, held to the ids of tokenizers: on awkward probes before any work, and then on a sample of all its text."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from zlib import crc32

import msgspec
import numpy as np

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.settings import MIB

USE_TOKENIZERS = ("use ", Flag("engine", "tokenizers"))
SAMPLE_EVERY = 256  # It is checked on about one character in this many.
SAMPLE_CHARACTERS = 8192
MAX_CHARACTERS = 512 * MIB  # Its cache of words has no bound, so it starts afresh after so much text.
PROBES = [
    "Hello, world! It's 3.14159, isn't it? WE'LL SEE: 1234567890 12 345",
    "  two leading spaces,\ta tab,\r\nCRLF, three\n\n\nlines and a trailing run   ",
    "naïve café e\u0301 ﬁ Ａｂｃ İstanbul ß Ǆ \u00a0\u2028\u200b\ufeff\x00\x7f\x85",
    "明天早上七点 ひらがな カタカナ 한국어 ไทย हिन्दी العربية",
    "👨‍👩‍👧‍👦🏳️‍🌈 \U0001f9a0 \U0010ffff",
    "def f(x):\n\treturn x ** 2  # ==== ---- ////\n" + " " * 70 + "a" * 300,
    " ",
    "x",
]


class CheckedGigatoken:
    """For one thread at a time. `spec` is a tokenizer.json, and `reference` gives a text's ids by tokenizers."""

    def __init__(self, spec: bytes, reference: Callable[[str], np.ndarray]) -> None:
        try:
            import gigatoken
        except ImportError:
            raise CorpusError("the engine gigatoken is not installed", "run `pip install gigatoken`") from None
        parts = msgspec.json.decode(spec, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(parts.get("added_tokens", b"null")) or []
        ordinary = [token for token in added if not token.get("special")]  # The special ones stay text.
        self._spec, self._load = msgspec.json.encode(parts | {"added_tokens": ordinary}), gigatoken.Tokenizer.from_json
        try:
            self._tokenizer = self._load(self._spec)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise CorpusError(f"gigatoken cannot run this tokenizer ({reason})", USE_TOKENIZERS) from None
        self._reference, self._characters = reference, 0
        for probe in [*PROBES, *(f"a{token['content']} b {token['content']}a" for token in added)]:
            self._compare(probe, self._tokenizer.encode(probe), f"the probe {probe[:40]!r}")

    def _compare(self, text: str, ids: np.ndarray, what: str) -> None:
        if not np.array_equal(ids, self._reference(text)):
            raise CorpusError(f"gigatoken and tokenizers give different ids for {what}", USE_TOKENIZERS)

    def _in_background(self, texts: list[str]) -> list[np.ndarray]:
        """Unlike `encode`, this lets other threads run. It costs an import of a third of a second."""
        layout = self._tokenizer.encode_batch(texts, parallel=False).layout
        ids = np.asarray(layout.content.data)
        return [ids[start:stop] for start, stop in pairwise(np.asarray(layout.offsets.data).tolist())]

    def encode(self, texts: list[str], shard: str, numbers: Sequence[int], beside_threads: bool) -> list[np.ndarray]:
        """The sample depends on the documents alone, so whoever tries a faulty one again finds the fault again."""
        if self._characters > MAX_CHARACTERS:
            self._tokenizer, self._characters = self._load(self._spec), 0
        documents = self._in_background(texts) if beside_threads and texts else list(map(self._tokenizer.encode, texts))
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        self._characters += int(lengths.sum())
        periods = np.maximum(1, SAMPLE_EVERY * SAMPLE_CHARACTERS // np.maximum(lengths, SAMPLE_CHARACTERS))
        for index in np.flatnonzero((np.asarray(numbers) + crc32(shard.encode())) % periods == 0).tolist():
            sample = texts[index][:SAMPLE_CHARACTERS]
            ids = documents[index] if sample == texts[index] else self._tokenizer.encode(sample)
            self._compare(sample, ids, f"a document of {shard} ({sample[:40]!r})")
        return documents
