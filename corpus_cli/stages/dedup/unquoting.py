"""The texts of JSON records as UTF-8, decoded by a kernel."""

import msgspec
import numpy as np

from corpus_cli.core.text.records import Utf8
from corpus_cli.stages.dedup import json_kernels
from corpus_cli.stages.dedup.json_kernels import DIGITS, NO_DIGIT, SLACK

# What each character stands for after a backslash, or 0, and then its value as a hexadecimal digit.
_TABLE = np.zeros(DIGITS + 256, np.uint8)
_TABLE[list(b'bfnrt"/\\')] = list(b'\b\f\n\r\t"/\\')
_TABLE[DIGITS:] = NO_DIGIT
_TABLE[DIGITS:][list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def _padded(pieces: list[msgspec.Raw] | list[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join([*pieces, bytes(SLACK)]), np.uint8)


class _Unquote:
    """A `LineUnquote`."""

    def __call__(self, values: list[msgspec.Raw]) -> Utf8 | None:
        source = _padded(values)
        text, ends = np.empty_like(source), np.empty(len(values), np.int64)
        size = json_kernels.unquote(source, len(values), _TABLE, text, ends)
        return Utf8(text[:size], ends) if size >= 0 else None

    def lift(self, pieces: list[bytes], key: bytes) -> tuple[Utf8, bytes] | None:
        source = _padded(pieces)
        text, rest, sizes = np.empty_like(source), np.empty_like(source), np.empty(2, np.int64)
        ends = np.empty(len(source) // len(key), np.int64)
        if json_kernels.lift(source, np.frombuffer(bytearray(key), np.uint8), _TABLE, text, ends, rest, sizes) < 0:
            return None
        lines, rest_size = sizes.tolist()
        return Utf8(text[: ends[lines - 1]], ends[:lines]), rest[:rest_size].tobytes()


unquote = _Unquote()
