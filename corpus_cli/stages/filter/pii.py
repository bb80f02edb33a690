"""Mask e-mail addresses and public IP addresses.

A kernel finds the candidates, and the rules here judge each from its neighbouring bytes. A document's addresses are
numbered as they first appear, so one address keeps one stand-in there, and a stand-in says nothing of the address.
"""

import re
from collections.abc import Iterator
from ipaddress import IPv4Network, IPv6Address, IPv6Network
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from corpus_cli.core.text.records import Utf8
from corpus_cli.stages.filter.escapes import past_escape, unescaped, with_escaped_letters
from corpus_cli.stages.filter.pii_kernels import EMAIL, IPV4, IPV6, find_candidates
from corpus_cli.stages.kernels import preload

VERSION = 2  # Of what is masked, and by what. It is all of this step's identity.
CONTEXT = 48  # Bytes on each side of a candidate that the rules see.
MAX_EMAIL = 254

# The lists are written out because `ipaddress.is_global` changes between releases of Python.
_NOT_PUBLIC_V4 = [
    (int(network.network_address), int(network.broadcast_address))
    for network in map(
        IPv4Network,
        "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 "  # noqa: SIM905
        "192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3".split(),
    )
]
_NOT_PUBLIC_V6 = (IPv6Network("2001:db8::/32"), IPv6Network("2001:2::/48"))
_EXAMPLE_V4 = (b"192.0.2", b"198.51.100", b"203.0.113")
_RESOLVERS = (b"8.8.8.8", b"8.8.4.4", b"1.1.1.1", b"9.9.9.9")

_EMAIL = re.compile(
    rb"[._%+-]*+(?P<address>(?P<local>[^@]++)@"
    rb"(?P<domain>(?:[^.-][^.]*+\.)+(?:xn--[a-z0-9-]++|[a-z]{2,24}+)))(?![a-z0-9])",
    re.IGNORECASE,
)
_RUN_ON = re.compile(rb"@[^@]+?\.(?:com|org|net|edu|gov)(?=\.?[A-Z][a-z]{2})")  # Extracted text: "a@b.com.Then".
_NO_MAIL_DOMAIN = re.compile(
    rb"(?:^|\.)example\.(?:com|org|net)$|^v?\d+\.\d+\.|\.(?:example|test|invalid|localhost|local|localdomain"
    rb"|png|jpe?g|gif|svg|webp|avif|ico|bmp|tiff?|pdf|mp[34]|[cm]?js|jsx|tsx?|s?css|html?|php|json|xml|ya?ml|toml|txt"
    rb"|gz|tgz|tar|zip|conf|log|patch|service|socket|target|timer|slice|mount|device|scope)$",
    re.IGNORECASE,
)
_OCTET = rb"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = re.compile(rb"\.".join([_OCTET] * 4))
_VERSION_BEFORE = re.compile(
    rb"(?:\w\.?|[a-z]\d*-|[=<>~!]= ?|[\^~]|\xc2\xa7 ?"
    rb"|(?:version|\b(?:v|ver|rev|revision|release|build|firmware|linux|kernel|(?:sub)?section|sec|chapter|clause"
    rb"|paragraph|table|figure|fig|appendix|annex|oid|ec))s?(?: (?:is|was|of|to|number))?"
    rb"[ \t\xc2\xa0.:=#\"'(_*>]{0,6})\Z"
)
_VERSION_AFTER = re.compile(rb"[a-z_]|\.[a-z*]|\+\w|-(?!\d+\.\d+\.\d+\.\d)\w")
_TITLE_AFTER = re.compile(rb"\.(?: +|\t|\xc2\xa0)\S")
_NETWORK_BEFORE = re.compile(
    rb"\b(?:ips?|ipv4|inet|addr|address(?:es)?|dns|host|(?:name)?servers?|gateway|proxy|resolver|ping|ssh|telnet"
    rb"|connect(?:s|ed|ing|ions?)?|login|client)\b[^\n]{0,32}\Z"
)
_NETWORK_AFTER = re.compile(rb":\d\d|/\d\d?\b(?!\.\d)| port\b")


class _Edit(NamedTuple):
    document: int
    start: int
    end: int
    kind: int
    replacement: bytes


def preload_masking() -> None:
    """Do once, before workers are forked, what each would do before its first batch."""
    preload(find_candidates)


def _email(candidate: bytes) -> tuple[int, int] | None:
    """Where in the candidate an address lies, if one does."""
    candidate = candidate[: 2 * MAX_EMAIL]
    run_on = _RUN_ON.search(candidate)
    match = _EMAIL.match(candidate[: run_on.end()] if run_on else candidate)
    if not match or len(match["address"]) > MAX_EMAIL or match["local"] == b"git":
        return None
    return None if _NO_MAIL_DOMAIN.search(match["domain"]) else match.span("address")


def _is_public_v4(candidate: bytes, before: bytes, after: bytes) -> bool:
    if not (match := _IPV4.fullmatch(candidate)):
        return False
    parts = bytes(map(int, match.groups()))
    number = int.from_bytes(parts)
    if any(low <= number <= high for low, high in _NOT_PUBLIC_V4):
        return False
    if _VERSION_AFTER.match(after) or _VERSION_BEFORE.search(before):
        return False
    starts_line = not before.rpartition(b"\n")[2].strip(b" \t#*")
    if starts_line and max(parts) < 100 and _TITLE_AFTER.match(after):
        return False
    if max(parts) >= 40 and max(parts[:3]) >= 20 and any(parts[2:]):
        return True
    # Most versions and section numbers look like this, and about one public address in a thousand.
    if before.endswith(b"/"):  # A URL, or a product as in nginx/1.9.7.1.
        return before.endswith(b"//")
    if candidate in _RESOLVERS:
        return not (starts_line and candidate == b"1.1.1.1" and after.startswith(b" "))
    return bool(_NETWORK_AFTER.match(after) or _NETWORK_BEFORE.search(before))


def _ipv6(candidate: bytes, before: bytes, after: bytes) -> tuple[int, int] | None:
    address = candidate.rstrip(b".")
    address = address if address.endswith(b"::") else address.removesuffix(b":")
    if before[-1:].isalnum() or (address == candidate and after[:1].isalnum()) or len(address) > 45:
        return None
    try:
        parsed = IPv6Address(address.decode())
    except ValueError:
        return None
    return None if any(parsed in network for network in _NOT_PUBLIC_V6) else (0, len(address))


def _stand_in(kind: int, number: int) -> bytes:
    """For a document's addresses of one kind, counted from 0. Those of IPv4 come round again after 762."""
    if kind == EMAIL:
        return b"email%d@example.com" % (number + 1) if number else b"email@example.com"
    if kind == IPV4:
        return b"%b.%d" % (_EXAMPLE_V4[number // 254 % 3], number % 254 + 1)
    return b"2001:db8::%x" % (number % 0xFFFF + 1)


def _candidates(texts: Utf8) -> np.ndarray:
    found = np.empty(4096, np.int64)
    count = find_candidates(texts.text, texts.ends, found)
    if 4 * count > len(found):
        found = np.empty(4 * count, np.int64)
        find_candidates(texts.text, texts.ends, found)
    rows = found[: 4 * count].reshape(-1, 4)
    return rows[np.lexsort((-rows[:, 2], rows[:, 1]))]  # An e-mail address comes before an IP address inside it.


def _edits(texts: Utf8) -> Iterator[_Edit]:
    text = memoryview(texts.text)
    for document, candidates in groupby(map(np.ndarray.tolist, _candidates(texts)), itemgetter(0)):
        first, last = int(texts.ends[document - 1]) if document else 0, int(texts.ends[document])
        numbers: dict[int, dict[bytes, int]] = {EMAIL: {}, IPV4: {}, IPV6: {}}
        done = first
        for _, start, end, kind in candidates:
            if kind == EMAIL:
                start = max(start, done)  # In a@b.com-c@d.com the second candidate begins inside the first address.
                reach = max(done, start - MAX_EMAIL), min(last, end + MAX_EMAIL)
                start, end = with_escaped_letters(text, reach[0], start, end, reach[1])
                start = past_escape(text, done, start, end)
                span = _email(bytes(text[start:end]))
            elif start < done:
                continue
            else:
                start = past_escape(text, done, start, end)
                candidate = bytes(text[start:end])
                before = unescaped(bytes(text[max(first, start - CONTEXT) : start])).lower()
                after = bytes(text[end : min(last, end + CONTEXT)]).lower()
                if kind == IPV6:
                    span = _ipv6(candidate, before, after)
                else:
                    span = (0, end - start) if _is_public_v4(candidate, before, after) else None
            if span:
                start, done = start + span[0], start + span[1]
                number = numbers[kind].setdefault(unescaped(bytes(text[start:done])).lower(), len(numbers[kind]))
                yield _Edit(document, start, done, kind, _stand_in(kind, number))


def mask(texts: Utf8) -> tuple[Utf8, np.ndarray, np.ndarray]:
    """The texts with stand-ins, and how many e-mail addresses and how many IP addresses each had."""
    emails, ips, growth = np.zeros((3, len(texts.ends)), np.int64)
    text, masked, done = memoryview(texts.text), bytearray(), 0
    for edit in _edits(texts):
        masked += text[done : edit.start]
        masked += edit.replacement
        (emails if edit.kind == EMAIL else ips)[edit.document] += 1
        growth[edit.document] += len(edit.replacement) - (edit.end - edit.start)
        done = edit.end
    if not done:
        return texts, emails, ips
    masked += text[done:]
    return Utf8(np.frombuffer(masked, np.uint8), texts.ends + growth.cumsum()), emails, ips


def found(text: str) -> list[tuple[str, str]]:
    """Each address that `mask` replaces in this text, in order, with its stand-in."""
    data = bytearray(text.encode())
    edits = _edits(Utf8(np.frombuffer(data, np.uint8), np.array([len(data)], np.int64)))
    return [(data[edit.start : edit.end].decode(), edit.replacement.decode()) for edit in edits]
