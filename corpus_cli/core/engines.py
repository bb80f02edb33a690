"""Text to ids, with the same result from every engine: no sampling, truncation, padding or special tokens."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tokenizers

from corpus_cli.core.checked_gigatoken import SAMPLE_CHARACTERS, CheckedGigatoken
from corpus_cli.core.errors import CorpusError, Flag, Words
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.memory import MIN_CHECKED, room_for
from corpus_cli.core.vocabulary import BYTES, copy_path

Encode = Callable[[list[str]], list[np.ndarray]]
COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # From tokenizers 1.0 on.
IS_FAST = COMPILES  # Earlier releases take about 20 times as long.
SAMPLING = ("dropout", "alpha", "nbest_size")
# Bytes of memory that encoding takes for each byte of a document: for prose, and at worst (digits, or one long word).
# They are the peaks of address space that benchmarks/encoding_memory.py finds, rounded up.
MEMORY_MULTIPLES = {
    "bytes": (6, 6),
    "gigatoken": (6, 36),
    "tokenizers 1": (16, 60),
    "tokenizers 1, Unigram": (55, 100),
    "tokenizers 0": (135, 450),
    "tokenizers 0, Unigram": (115, 150),
}
_lock = threading.RLock()  # A tokenizer is loaded once, and gigatoken serves one thread at a time.


def _after_fork() -> None:
    """A thread that held the lock is gone in the child, and may have left gigatoken in the middle of a call."""
    global _lock
    if _lock.acquire(blocking=False):
        _lock.release()
    else:
        _lock = threading.RLock()
        _gigatoken.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


class Choice(NamedTuple):
    """The engine that does the work, and a line for the user."""

    engine: str
    line: CorpusError | None = None


def _slow(why: str, remedy: Words = "") -> Choice:
    # transformers does not import beside tokenizers 1.0.
    upgrade = "" if find_spec("transformers") else "install tokenizers>=1.0"
    ways = (upgrade, ", or " if upgrade and remedy else "", remedy)
    elsewhere = "run `corpus tokenize` in an environment of its own, without transformers"
    fix = ("to go many times faster with the same ids, ", ways if upgrade or remedy else elsewhere)
    return Choice(
        "tokenizers", CorpusError(f"The engine is tokenizers {tokenizers.__version__}, which is slow{why}", fix)
    )


def choose(folder: Path, vocabulary: Vocabulary, engine: str) -> Choice:
    """The engine "auto" is tokenizers 1.x, else gigatoken where it passes its probes, else the slow tokenizers 0.x."""
    if vocabulary.sha256 == BYTES:
        return Choice("tokenizers" if engine == "auto" else engine)
    if engine == "gigatoken" or (IS_FAST and engine == "tokenizers"):
        return Choice(engine)
    if IS_FAST:
        return Choice("tokenizers", CorpusError(f"The engine is tokenizers {tokenizers.__version__}"))
    if engine == "tokenizers":
        return _slow("", ("use " if find_spec("gigatoken") else "install gigatoken and use ", Flag("engine", "auto")))
    path = copy_path(folder, vocabulary)
    if _traits(path)[1]:
        return _slow(": gigatoken runs only BPE")
    if not find_spec("gigatoken"):
        return _slow(": gigatoken is not installed", "install gigatoken")
    with _lock:
        _reference(path, vocabulary.dtype)  # Its faults are not gigatoken's.
        try:
            _gigatoken(path, vocabulary.dtype)
        except CorpusError as error:
            return _slow(f": {error.problem}")
    return Choice(
        "gigatoken", CorpusError(f"The engine is gigatoken, checked against tokenizers {tokenizers.__version__}")
    )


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

    def encode(texts: list[str]) -> list[np.ndarray]:
        if len(texts) == 1 and len(texts[0]) <= SAMPLE_CHARACTERS:
            # A probe must not start the library's threads, as the workers are forked after it.
            return [np.array(legacy.encode(texts[0], add_special_tokens=False).ids, dtype)]
        return [np.array(one.ids, dtype) for one in legacy.encode_batch_fast(texts, add_special_tokens=False)]

    return encode


def _utf8(texts: list[str]) -> list[np.ndarray]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


@lru_cache(maxsize=2)
def _gigatoken(path: Path, dtype: str) -> CheckedGigatoken:
    """One for the process: it takes a quarter of a second to load, and doubles its speed as it learns the words."""
    reference = _reference(path, dtype)
    return CheckedGigatoken(_without_sampling(path), lambda text: reference([text])[0])


def _by_gigatoken(path: Path, dtype: str, shard: str, texts: list[str], numbers: Sequence[int]) -> list[np.ndarray]:
    with _lock:
        is_background = threading.current_thread() is not threading.main_thread()
        return _gigatoken(path, dtype).encode(texts, shard, numbers, is_background)


def _is_prose(text: str) -> bool:
    """Whether its words are of a usual length, on average."""
    spaces = text.count(" ")
    return 3 * spaces <= len(text) <= 12 * spaces


def encoder(
    folder: Path, vocabulary: Vocabulary, engine: str, shard: str
) -> Callable[[list[str], Sequence[int]], list[np.ndarray]]:
    """A function of texts and their record numbers, for the shard of this name. `engine` is one that `choose` gave."""
    encode: Encode = _utf8
    path, kind = copy_path(folder, vocabulary), BYTES
    if vocabulary.sha256 != BYTES:
        with _lock:
            encode = _reference(path, vocabulary.dtype)
        kind = f"tokenizers {int(COMPILES)}" + ", Unigram" * _traits(path)[1]
        kind = engine if engine == "gigatoken" else kind
    prose, worst = MEMORY_MULTIPLES[kind]

    def within_memory(texts: list[str], numbers: Sequence[int]) -> list[np.ndarray]:
        longest = max(texts, key=len, default="")
        with room_for(shard, numbers, texts, prose if len(longest) >= MIN_CHECKED and _is_prose(longest) else worst):
            return (
                _by_gigatoken(path, vocabulary.dtype, shard, texts, numbers) if kind == "gigatoken" else encode(texts)
            )

    return within_memory
