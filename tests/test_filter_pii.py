"""Masking of e-mail and IP addresses."""

import ipaddress
import json
import random
import re

import numpy as np
import pytest

from corpus_cli.core.text.utf8 import joined
from corpus_cli.stages.filter import pii
from corpus_cli.stages.filter.pii_kernels import EMAIL, IPV4, IPV6, find_candidates

pytestmark = pytest.mark.kernels


def masked(*texts):
    (text, ends), emails, ips = pii.mask(joined([text.encode() for text in texts]))
    assert len(text) == (ends[-1] if texts else 0)
    return [part.tobytes().decode() for part in np.split(text, ends)[:-1]], emails.tolist(), ips.tolist()


@pytest.mark.parametrize(
    "marked",
    [
        *("«jo@mail.com»", "Write to «Jo.Doe+x@Mail.co.UK».", "<«a_b@c-d.org»>", "mailto:«a@163.com»?subject=x"),
        *("«josé.müller@bücher.de»", "请联系«li@qq.com»谢谢", "...«a@b.io»...", "«a@b.com».Then", "«a@b.org»Next"),
        *("«a@b.com»-«c@d.com»", "«84.12.9.201@spam.net»", "«a@b.xn--p1ai»", "«93.184.216.34»", "at «93.184.216.34»."),
        *(
            "http://«84.12.9.201»:80/a",
            "root@«84.12.9.201»",
            "«84.12.9.1»-«84.12.9.99»",
            "ip=«84.12.9.201»",
            "«8.8.8.8»",
        ),
        *("the server at «1.2.3.4»", "«5.6.7.8»:443", "«66.249.66.1» - - [27/Nov]", "::ffff:«84.12.9.201»"),
        *(
            "«2606:4700:4700::1111».",
            "[«2a00:1450:4001:81b::200e»]:443",
            "«2001:67c:2564::»/48",
            "«2a03:2880::1»: down",
        ),
    ],
)
def test_addresses_are_masked_and_nothing_beside_them(marked):
    text, addresses = re.sub("[«»]", "", marked), re.findall("«(.*?)»", marked)
    pairs = pii.found(text)
    assert [what for what, _ in pairs] == addresses
    emails = sum("@" in address for address in addresses)
    expected = re.sub("«(.*?)»", lambda match: dict(pairs)[match[1]], marked)
    assert masked(text) == ([expected], [emails], [len(addresses) - emails])
    assert pii.found(expected) == []


@pytest.mark.parametrize(
    "text",
    [
        *("v1.2.3.4", "version 10.4.2.1", "Version: 84.12.9.201", "pkg-1.2.3.4.tar.gz", "lib-84.12.9.201", "1.2.3.4"),
        *("==2.0.1.3", "x >= 84.12.9.201", "84.12.9.201.7", "84.12.9.201-beta", "Chrome/120.0.0.0", "Linux 2.6.32.71"),
        *("Server: openresty/1.9.7.1", "see Section\xa049.6.4.12", "a\n49.6.4.12. Callbacks", "1.1.1.1 Scope"),
        *("react@18.2.0", "react@18.2.0-rc.next", "logo@2x.png", "git@github.com:a/b.git", "getty@tty1.service"),
        *("10.1.2.3", "127.0.0.1", "192.168.100.200", "172.16.200.1", "203.0.113.99", "255.255.255.0", "84.12.9.256"),
        *("a::b", "x[2000::2]", "fe80::1", "2001:db8::5", "2020:12:25 10:00", "me@example.org", "a @ b.com", "x@w.T"),
    ],
)
def test_versions_code_and_addresses_of_nobody_stay(text):
    assert masked(text) == ([text], [0], [0])


def test_stand_ins_depend_on_the_document_alone():
    first, second = "a@b.com, c@d.com, A@B.com at 84.12.9.201", "c@d.com 2606:4700::1 version "
    expected = "email@example.com, email2@example.com, email@example.com at 192.0.2.1"
    assert masked(first, second, first[-11:]) == (
        [expected, "email@example.com 2001:db8::1 version ", "192.0.2.1"],
        [3, 1, 0],
        [1, 1, 1],
    )
    assert masked("jo@", "mail.com 84.12", "", ".9.201")[0] == ["jo@", "mail.com 84.12", "", ".9.201"]
    assert masked() == ([], [], [])


def test_public_addresses_are_those_that_python_calls_global():
    rng = random.Random(0)
    addresses = [ipaddress.IPv4Address(rng.getrandbits(32)) for _ in range(3000)]
    pairs = pii.found("\n".join(f"IP {address}" for address in addresses))
    assert [what for what, _ in pairs] == [str(a) for a in addresses if a.is_global and not a.is_multicast]
    assert not any(ipaddress.ip_address(stand_in).is_global for _, stand_in in pairs)


ACCENTED = rb"\xc3[^\x97\xb7]|[\xc4\xc5]."
PIECES = [*"@@..::-_ 12a7F\né×日", "2a0b", "10.", "1.2.3", "jo", ".com", "84.12.9.201", "2606:4700::"]


def plain_candidates(text):
    """The kernel's twin."""
    for at in re.finditer(b"@", text):
        local = re.search(rb"(?:[\w.%%+-]|%b)+\Z" % ACCENTED, text[: at.start()])
        domain = re.match(rb"(?:[a-zA-Z0-9.-]|%b)+" % ACCENTED, text[at.end() :])
        if local and domain:
            yield local.start(), at.end() + domain.end(), EMAIL
    yield from ((*match.span(), IPV4) for match in re.finditer(rb"\d+(?:\.\d+)*", text) if match[0].count(b".") == 3)
    for match in re.finditer(rb"(?i)(?<![\da-f])2[\da-f]{3}:[\da-f][\da-f:.]*", text):
        yield *match.span(), IPV6


def test_the_kernel_finds_what_its_twin_finds_and_a_batch_changes_nothing():
    rng = random.Random(1)
    texts = ["".join(rng.choices(PIECES, k=rng.randint(0, 25))) for _ in range(2000)]
    batch, found, expected, offset = joined([text.encode() for text in texts]), np.empty(100_000, np.int64), [], 0
    for number, text in enumerate(map(str.encode, texts)):
        expected += [[number, offset + start, offset + end, kind] for start, end, kind in plain_candidates(text)]
        offset += len(text)
    count = find_candidates(*batch, found)
    assert sorted(found[: 4 * count].reshape(-1, 4).tolist()) == sorted(expected)
    assert {row[3] for row in expected} == {EMAIL, IPV4, IPV6}
    assert masked(*texts)[0] == [masked(text)[0][0] for text in texts]


@pytest.mark.parametrize("unit", ["a", "@", "1.", "a.", "2001:", "é", "-", "a-"])
def test_long_runs_end_and_stay(unit):
    """At this length a quadratic scan would take hours."""
    text = unit * 500_000 + "@" + unit * 500_000
    assert masked(text)[0] == [text]


@pytest.mark.parametrize("times", [1, 2])
def test_json_text_is_masked_as_the_strings_in_it_would_be(times):
    def encoded(text):
        for _ in range(times):
            text = json.dumps({"body": text}).replace("<", "\\u003c")
        return text

    rng = random.Random(2)
    addresses = ["ann@lee.org", "tom@ray.org", "josé@bücher.de", "émile@lee.org", "84.12.9.201"]
    gaps = ["\n", "\t", "\r\n", "\f", " ", '"', "<", "系", "😀", "×", "\n2606:4700::1\n"]
    texts = ["".join(rng.choice(gaps) + rng.choice(addresses) for _ in range(4)) for _ in range(300)]
    plain, *counts = masked(*texts)
    assert masked(*map(encoded, texts)) == (list(map(encoded, plain)), *counts)
