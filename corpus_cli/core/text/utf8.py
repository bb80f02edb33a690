"""Between lists of texts and the array of UTF-8 that kernels take."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from corpus_cli.core.text.records import Utf8


def joined(texts: Sequence[bytes | memoryview]) -> Utf8:
    """`texts` must be valid UTF-8."""
    ends = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()
    return Utf8(np.frombuffer(bytearray().join(texts), np.uint8), ends)


def encoded(texts: Sequence[str]) -> Utf8:
    return joined(list(map(str.encode, texts)))


def pieces(texts: Utf8) -> list[memoryview]:
    view = texts.text.data
    return [view[start:stop] for start, stop in pairwise([0, *texts.ends.tolist()])]


def decoded(texts: Utf8) -> list[str]:
    return [str(piece, "utf-8") for piece in pieces(texts)]


def taken(texts: Utf8, indices: Sequence[int] | np.ndarray) -> Utf8:
    return joined(list(map(pieces(texts).__getitem__, indices)))
