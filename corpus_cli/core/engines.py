"""Text to ids, with the same result from every engine: no sampling, truncation, padding or special tokens."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.memory import room_for
from corpus_cli.core.vocabulary import BYTES, copy_path, remarks

Encode = Callable[[list[str]], list[np.ndarray]]
COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # From tokenizers 1.0 on.
_USE_TOKENIZERS = ("use ", Flag("engine", "tokenizers"))
SAMPLING = ("dropout", "alpha", "nbest_size")
# Bytes of memory that encoding takes for each byte of a document: for prose, and at worst (digits, or one long word).
# They are the peaks of address space that benchmarks/encoding_memory.py finds, rounded up.
MEMORY_MULTIPLES = {
    "bytes": (6, 6),
    "gigatoken": (6, 36),
    "tokenizers 1": (16, 60),
    "tokenizers 1, Unigram": (55, 100),
    "tokenizers 0": (130, 450),
    "tokenizers 0, Unigram": (105, 150),
}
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


def _slow_engine_advice() -> CorpusError:
    # transformers does not import beside tokenizers 1.0.
    upgrade = "" if find_spec("transformers") else "install tokenizers>=1.0, or "
    return CorpusError(
        f"tokenizers {tokenizers.__version__} is slow",
        (
            f"to go many times faster with the same ids, {upgrade}install gigatoken and use ",
            Flag("engine", "gigatoken"),
        ),
    )


def advice(folder: Path, vocabulary: Vocabulary, engine: str, eos_was_given: bool) -> list[CorpusError]:
    """What to tell a user before encoding begins. Each is shown, not raised; the loader spells its flags first."""
    is_slow = not COMPILES and engine == "tokenizers" and vocabulary.sha256 != BYTES
    return remarks(vocabulary, folder, eos_was_given) + ([_slow_engine_advice()] if is_slow else [])


class _Model(msgspec.Struct):
    vocab: msgspec.Raw
    dropout: Any = None


class _Spec(msgspec.Struct):
    model: _Model


@lru_cache(maxsize=2)
def _traits(path: Path) -> tuple[bool, bool]:
    """Whether the tokenizer asks for dropout, and whether it is a Unigram model, which older files do not say."""
    model = msgspec.json.decode(path.read_bytes(), type=_Spec).model
    return bool(model.dropout), memoryview(model.vocab)[:1] == b"["


def engine_key(folder: Path, vocabulary: Vocabulary, engine: str) -> str:
    """The engine, as it stands in the key of a token file.

    Release 0.1.0 left dropout on under tokenizers 1.0, and its files do not say under which they were made.
    """
    has_dropout = vocabulary.sha256 != BYTES and _traits(copy_path(folder, vocabulary))[0]
    return f"{engine} without dropout" if has_dropout else engine


def _without_sampling(path: Path) -> bytes:
    """The tokenizer.json less the settings that make ids random. No release or engine can then act on them."""
    spec = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(spec["model"], type=dict[str, msgspec.Raw])
    return msgspec.json.encode(spec | {"model": {key: value for key, value in model.items() if key not in SAMPLING}})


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
        tokenizer = tokenizers.Tokenizer.from_str(_without_sampling(path).decode())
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


def _utf8(texts: list[str]) -> list[np.ndarray]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class _CheckedGigatoken:
    """gigatoken, compared with tokenizers on the probes and on a sample that runs through the whole shard."""

    def __init__(self, path: Path, reference: Encode, name: str) -> None:
        try:
            import gigatoken
        except ImportError:
            raise CorpusError("the engine gigatoken is not installed", "run `pip install gigatoken`") from None
        spec = msgspec.json.decode(_without_sampling(path))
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


def _is_prose(text: str) -> bool:
    """Whether its words are of a usual length, on average."""
    return 3 * text.count(" ") <= len(text) <= 12 * text.count(" ")


def encoder(
    folder: Path, vocabulary: Vocabulary, engine: str, shard: str
) -> Callable[[list[str], Sequence[int]], list[np.ndarray]]:
    """A function of texts and their record numbers, for the shard of this name.

    gigatoken's cache has no bound, so each shard gets a new one.
    """
    encode: Encode = _utf8
    path, kind = copy_path(folder, vocabulary), BYTES
    if vocabulary.sha256 != BYTES:
        encode = _reference(path, vocabulary.dtype)
        kind = f"tokenizers {int(COMPILES)}" + ", Unigram" * _traits(path)[1]
        if engine == "gigatoken":
            encode, kind = _CheckedGigatoken(path, encode, shard), engine
    prose, worst = MEMORY_MULTIPLES[kind]

    def within_memory(texts: list[str], numbers: Sequence[int]) -> list[np.ndarray]:
        with room_for(shard, numbers, texts, prose if _is_prose(max(texts, key=len, default="")) else worst):
            return encode(texts)

    return within_memory
