"""Backslash escapes beside an address, as in JSON text and source code.

To the kernel, the `n` of `\\nann@lee.org` begins the address, and masking it would leave the invalid escape `\\e`.
Any number of backslashes begins an escape, since JSON text often holds more JSON text, or code.
"""

import re

_ESCAPE = re.compile(rb"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([bfnrt\"/]))")
_WHOLE_ESCAPE = re.compile(rb"\\*" + _ESCAPE.pattern)
_LONGEST = len(rb"\u0000")
_MEANINGS = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_ACCENTED = rb"u(?i:00(?![df]7)[c-f]|01[0-7])[0-9a-fA-F]"  # The Latin letters that the kernel takes unescaped.
_ACCENTED_AHEAD = re.compile(_ACCENTED)
_LOCAL_BEHIND = re.compile(rb"[\w.%+-]*+\\++\Z")
_DOMAIN_AHEAD = re.compile(rb"(?:\\++%b[a-zA-Z0-9.-]*+)*+" % _ACCENTED)


def _meaning(escape: re.Match[bytes]) -> bytes:
    if letter := escape[3]:
        return _MEANINGS.get(letter, letter)
    return chr(int(escape[1] or escape[2], 16)).encode(errors="replace")


def unescaped(text: bytes) -> bytes:
    return _WHOLE_ESCAPE.sub(_meaning, text) if b"\\" in text else text


def past_escape(text: memoryview, first: int, start: int, end: int) -> int:
    """`start`, or the end of the escape that it lies within. Nothing before `first` is read."""
    for escape in _ESCAPE.finditer(text, max(first, start - _LONGEST + 1), min(end, start + _LONGEST)):
        if escape.start() < start < escape.end():
            return escape.end()
    return start


def with_escaped_letters(text: memoryview, first: int, start: int, end: int, last: int) -> tuple[int, int]:
    """An e-mail address's span, widened over escaped letters as in `jos\\u00e9@lee.org`, from `first` to `last`."""
    while _ACCENTED_AHEAD.match(text, start, end) and (behind := _LOCAL_BEHIND.search(text, first, start)):
        start = behind.start()
    ahead = _DOMAIN_AHEAD.match(text, end, last)
    return start, ahead.end() if ahead else end
