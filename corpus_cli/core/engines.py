"""Text to ids, with the same result from every engine: no truncation, no padding, and no special tokens."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.vocabulary import BYTES, copy_path

Encode = Callable[[list[str]], list[np.ndarray]]
COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # From tokenizers 1.0 on.
_USE_TOKENIZERS = ("use ", Flag("engine"), " tokenizers")
SAMPLE_EVERY = 256  # gigatoken is checked on about one character in this many.
SAMPLE_CHARACTERS = 8192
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


def slow_engine_advice(vocabulary: Vocabulary, engine: str) -> str | None:
    if COMPILES or engine != "tokenizers" or vocabulary.sha256 == BYTES:
        return None
    return (
        f"tokenizers {tokenizers.__version__} is slow. To go many times faster with the same ids, install "
        "tokenizers>=1.0, or install gigatoken and choose it with --engine gigatoken (in the loader, engine=)."
    )


def versions(engine: str) -> dict[str, str]:
    found = {"tokenizers": tokenizers.__version__}
    if engine not in found:
        from importlib.metadata import version  # A fiftieth of a second, which the usual run is spared.

        found[engine] = version(engine)
    return found


def set_threads(count: int) -> None:
    """Cap the tokenizer's threads in this process."""
    if COMPILES:
        tokenizers.set_max_threads(count)
    else:
        os.environ["TOKENIZERS_PARALLELISM"] = str(count > 1).lower()
        os.environ["RAYON_NUM_THREADS"] = str(count)


@lru_cache(maxsize=2)
def _reference(path: Path, dtype: str) -> Encode:
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None  # type: ignore[attr-defined]
        compiled = tokenizer.compile() if COMPILES else None
    except Exception as error:  # tokenizers 0.23 raises bare Exceptions.
        raise CorpusError(f"tokenizers {tokenizers.__version__} cannot load {path} ({error})") from None
    if compiled:
        return lambda texts: [
            np.from_dlpack(encoding.ids_dlpack).astype(dtype)  # Narrowed while it is in the processor's cache.
            for encoding in compiled.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
            )
        ]
    legacy: Any = tokenizer
    legacy.no_truncation()
    legacy.no_padding()
    legacy.encode_special_tokens = True
    return lambda texts: [
        np.array(encoding.ids, dtype) for encoding in legacy.encode_batch_fast(texts, add_special_tokens=False)
    ]


class _CheckedGigatoken:
    """gigatoken, compared with tokenizers on the probes and on a sample that runs through the whole shard."""

    def __init__(self, path: Path, reference: Encode, name: str) -> None:
        try:
            import gigatoken
        except ImportError:
            raise CorpusError("the engine gigatoken is not installed", "run `pip install gigatoken`") from None
        spec = msgspec.json.decode(path.read_bytes())
        added = spec.get("added_tokens") or []
        spec["added_tokens"] = [token for token in added if not token.get("special")]  # So that they stay text.
        try:
            self._tokenizer = gigatoken.Tokenizer.from_json(msgspec.json.encode(spec))
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise CorpusError(f"gigatoken cannot run this tokenizer ({reason})", _USE_TOKENIZERS) from None
        self._reference, self._name, self._credit = reference, name, 0
        for probe in [*PROBES, "".join(f"a{token['content']} b {token['content']}" for token in added) or "a"]:
            self._compare(probe, self._tokenizer.encode(probe), f"the probe {probe[:40]!r}")

    def _compare(self, text: str, ids: np.ndarray, what: str) -> None:
        if not np.array_equal(ids, self._reference([text])[0]):
            raise CorpusError(f"gigatoken and tokenizers give different ids for {what}", _USE_TOKENIZERS)

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        documents = list(map(self._tokenizer.encode, texts))
        for text, ids in zip(texts, documents):
            if self._credit >= 0:
                sample = text[:SAMPLE_CHARACTERS]
                what = f"a document of {self._name} ({sample[:40]!r})"
                self._compare(sample, ids if sample == text else self._tokenizer.encode(sample), what)
                self._credit -= SAMPLE_EVERY * len(sample)
            self._credit += len(text)
        return documents


def encoder(folder: Path, vocabulary: Vocabulary, engine: str, name: str) -> Encode:
    """An encoder for the shard `name`. gigatoken's cache has no bound, so each shard gets a new one."""
    if vocabulary.sha256 == BYTES:
        return lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts]
    path = copy_path(folder, vocabulary)
    reference = _reference(path, vocabulary.dtype)
    return _CheckedGigatoken(path, reference, name) if engine == "gigatoken" else reference
