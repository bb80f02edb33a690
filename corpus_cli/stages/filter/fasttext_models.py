"""fastText classifiers, for languages and for `--classifier`.

The library trusts its file: one that is cut short makes it loop for ever, or score with whatever lies in memory. So the
file's layout is walked here first, which also gives the labels without loading gigabytes of weights.
"""

import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from corpus_cli.core.errors import CorpusError
from corpus_cli.stages.filter.model_files import ModelFiles, require_extra

PREFIX = "__label__"
_MAGIC = struct.pack("<i", 793712314)
_LATEST_FORMAT, _SUPERVISED = 12, 3
_HEADER = struct.Struct("<4xi28xi24x4xii8xq")  # The format, the kind of model, words, labels, and pruned n-grams.
_ENTRY = rb"([^\0]*+)\0.{9}"  # A word or a label, its count and its kind.


def _quantizer_end(data: mmap.mmap, at: int) -> int:
    return at + 16 + 256 * 4 * struct.unpack_from("<I", data, at)[0]


def _matrix_end(data: mmap.mmap, at: int, quantized: bool) -> int:
    if not quantized:
        rows, columns = struct.unpack_from("<QQ", data, at)
        return at + 16 + 4 * rows * columns
    has_norms, rows, _, codes = struct.unpack_from("<?QQI", data, at)
    at = _quantizer_end(data, at + 21 + codes)
    return _quantizer_end(data, at + rows) if has_norms else at


def _walk(data: mmap.mmap) -> list[str]:
    version, kind, words, labels, pruned = _HEADER.unpack_from(data)
    if version > _LATEST_FORMAT:
        raise CorpusError(f"it has format {version} of fastText", "save it with fastText 0.9")
    if kind != _SUPERVISED:
        raise CorpusError("it holds word vectors, and has no labels", "give a model made by `fasttext supervised`")
    entries = re.compile(rb"(?:[^\0]*+\0.{9}){%d}+((?:[^\0]*+\0.{9}){%d}+)" % (words, labels), re.DOTALL)
    if not (dictionary := entries.match(data, _HEADER.size)):
        raise EOFError
    at = dictionary.end() + 8 * max(pruned, 0)
    quantized = bool(data[at])
    at = _matrix_end(data, at + 1, quantized)
    if _matrix_end(data, at + 1, quantized and bool(data[at])) > len(data):
        raise EOFError
    names = re.findall(_ENTRY, dictionary[1], re.DOTALL)
    return sorted(name.decode(errors="replace").removeprefix(PREFIX) for name in names)


def labels_of(model: ModelFiles) -> tuple[str, ...]:
    """Check that the file is a whole classifier, and give its labels, sorted and less their prefix."""
    with open(model.path, "rb") as file:
        if file.read(4) != _MAGIC:
            raise CorpusError("it is not a fastText model", "give an unpacked .bin or .ftz file", file=model.source)
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                labels = _walk(data)
        except (EOFError, struct.error, IndexError, OverflowError):
            raise CorpusError("the model is truncated or damaged", "get a whole copy", file=model.source) from None
        except CorpusError as error:
            raise error.about(model.source) from None
    if not labels:
        raise CorpusError("the model has no labels", f"train it on lines that hold {PREFIX}NAME", file=model.source)
    require_extra("fasttext", "fasttext", "a fastText model")
    return tuple(labels)


@cache
def _load(model: ModelFiles) -> Any:
    require_extra("fasttext", "fasttext", "a fastText model")
    import fasttext_pybind  # Beneath `fasttext`, whose wrapper prints warnings and in some releases fails on NumPy 2.

    loaded = fasttext_pybind.fasttext()
    try:
        loaded.loadModel(model.verified())
    except ValueError as error:
        raise CorpusError(f"fastText cannot load it ({error})", "get a sound copy", file=model.source) from None
    return loaded


def predict(model: ModelFiles, texts: Sequence[str], labels: int) -> Iterator[dict[str, float]]:
    """For each text, so many of the likeliest labels, best first, with their probabilities."""
    loaded = _load(model)
    for text in texts:
        try:
            answers = loaded.predict(text.replace("\n", " ") + "\n", labels, 0.0, "replace")
        except RuntimeError as error:  # Weights that are not numbers.
            raise CorpusError(f"fastText failed ({error})", "train it again", file=model.source) from None
        yield {label.removeprefix(PREFIX): min(probability, 1.0) for probability, label in answers}
