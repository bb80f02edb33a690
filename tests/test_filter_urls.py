"""Block lists, and the column `domain`."""

import gzip
import random
from urllib.parse import urlsplit

import pytest
import zstandard

from corpus_cli.core import block_lists as urls
from corpus_cli.core.block_lists import BlockList, describe_block_list, entry, index_block_list
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.query.hosts import domain_of


def indexed(folder, content):
    (folder / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
    index_block_list(folder / "list", folder / "index")
    return BlockList(folder / "index")


def test_domains_block_their_subdomains_and_prefixes_block_their_host(tmp_path):
    lines = ["spam.com", "www.blogs.org", "news.net/ads/", "https://news.net/p?id=4", "*.xxx", "a.spam.com", "9.9.9.9"]
    expected = {
        "http://spam.com": 1,
        "HTTPS://user:secret@A.b.Spam.COM.:8080/x": 1,
        "https://a.spam.com/": 1,
        "<http://spam.com/>": 1,
        "spam.com/x": 1,
        "http://notspam.com/spam.com": 0,
        "http://spam.com.au": 0,
        "http://spam.com@fine.org": 0,
        "http://www.blogs.org/": 2,
        "http://blogs.org/": 2,
        "http://alice.blogs.org/": 0,
        "https://www.news.net/ads/1": 3,
        "https://news.net/%41ds": 3,
        "https://news.net/adsense": 0,
        "https://other.news.net/ads/1": 0,
        "http://news.net/p?id=42": 4,
        "https://news.net/": 0,
        "https://any.xxx/": 5,
        "http://9.9.9.9/": 7,
        None: 0,
        "": 0,
        "http://spam.org/\ud800": 0,
    }
    block_list = indexed(tmp_path, "\n".join(lines))
    assert dict(zip(expected, block_list.lines(list(expected)).tolist())) == expected
    assert block_list.lines([]).tolist() == []


@pytest.mark.parametrize(
    "line",
    [
        *("  BÜCHER.de\t", "xn--bcher-kva.de", "bu\u0308cher.de.", "*.bücher.de", ".bücher.de", "www.bücher.de"),
        *("https://bücher.de/", "bücher.de/*", "*://*.bücher.de/*", "bücher.de:443", "||bücher.de^", '"bücher.de",,'),
        *("0.0.0.0 bücher.de", "127.0.0.1\tother.de  bücher.de # why", "::1 bücher.de", "bücher.de#why"),
    ],
)
def test_a_domain_is_blocked_however_it_is_written(tmp_path, line):
    block_list = indexed(tmp_path, f"# A list\n! More\n\n127.0.0.1 localhost\n0.0.0.0 0.0.0.0\n{line}\n")
    asked = ["http://bücher.de/a", "https://www.xn--bcher-kva.de", "http://bucher.de", "http://localhost/"]
    assert block_list.lines(asked).tolist() == [6, 6, 0, 0]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("save", [bytes, gzip.compress, zstandard.compress])
def test_a_list_reads_alike_however_it_is_saved(tmp_path, ending, save):
    block_list = indexed(tmp_path, save(ending.join(["\ufeffa.com", "", "B.com/x  # why"]).encode()))
    assert block_list.lines(["http://a.com", "http://b.com/x"]).tolist() == [1, 3]
    assert [entry(tmp_path / "list", line) for line in (1, 3)] == ["a.com", "B.com/x"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        *((f"a.com\n{line}\n", "line 2: .* is not one domain") for line in ("domain", "a.com b.com", "a.com,b.com")),
        *((f"a.com\n{line}\n", "line 2: .* is not one domain") for line in ("a*.com", "a.com/*/b", "1.2.3.4 5.6.7.8")),
        ("a.com,adult\n", "line 1: .* save only the column"),
        ("*.a.com/ads\n", "line 1: .* is for one host"),
        ("a.com\n9.9.9.0/24\n", "line 2: .* range of addresses"),
        ("a.com\n".encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.com\nbücher.de".encode("latin-1"), "line 2: it is not UTF-8"),
        pytest.param("a.com/" + "x" * 100_000, "line 1: the line has", id="long"),
        ("# nothing\n", "blocks nothing"),
        pytest.param(gzip.compress(b"a.com\n" * 100)[:-9], "truncated", id="truncated"),
    ],
)
def test_a_bad_list_is_named_with_its_line_and_leaves_no_index(tmp_path, content, words):
    with pytest.raises(CorpusError, match=f"{tmp_path}/list.*{words}"):
        indexed(tmp_path, content)
    assert [path.name for path in tmp_path.iterdir()] == ["list"]


def test_a_list_is_known_by_its_content(tmp_path):
    indexed(tmp_path, "a.com")
    (tmp_path / "copy").write_text("a.com")
    described = describe_block_list(tmp_path / "list")
    assert described.sha256 == describe_block_list(tmp_path / "copy").sha256
    (tmp_path / "list").write_text("b.com")
    with pytest.raises(CorpusError, match="changed"):
        index_block_list(described.path, tmp_path / "other", described.sha256)
    with pytest.raises(CorpusError, match=r"no such file.*--block-urls"):
        describe_block_list(tmp_path / "absent")


def test_a_cut_index_is_refused(tmp_path):
    indexed(tmp_path, "a.com\nb.com")
    (tmp_path / "cut").write_bytes((tmp_path / "index").read_bytes()[:-1])
    with pytest.raises(CorpusError, match="damaged"):
        BlockList(tmp_path / "cut")


def test_the_index_agrees_with_a_plain_search_across_spills(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "SPILL_EVERY", 50)
    rng = random.Random(0)

    def place():
        host = ".".join("".join(rng.choices("abcde", k=2)) for _ in range(rng.randint(2, 3)))
        return host, "/" + "".join(rng.choices("xy/", k=rng.randint(1, 4))) + "x"

    entries = [(host, rng.choice(["", path, path])) for host, path in (place() for _ in range(900))]
    asked = [(host, path + place()[1]) for host, path in entries[:300]] + [place() for _ in range(500)]

    def first_line(host, path):
        for line, (domain, prefix) in enumerate(entries, 1):
            if (host == domain and path.startswith(prefix)) or (not prefix and host.endswith("." + domain)):
                return line
        return 0

    block_list = indexed(tmp_path, "\n".join(map("".join, entries)))
    expected = [first_line(*url) for url in asked]
    assert block_list.lines([f"https://{host}{path}" for host, path in asked]).tolist() == expected
    assert expected.count(0) > 100


def test_the_domain_is_the_host_less_www():
    for url in ("https://WWW.Example.co.uk:80/a?b#c", "ftp://a:b@www2.x.org", "http://bücher.de?x", "//10.0.0.1/"):
        assert domain_of(url) == urlsplit(url).hostname.removeprefix("www.")
    assert domain_of("www.x.org/a") == "x.org" and domain_of("http://www.com") == "www.com"
    junk = [None, 7, "", "word", "two words.com", "mailto:a@b.com", "file:///a", "http://[", "http://\ud800.com"]
    assert {domain_of(url) for url in [*junk, "a." * 100_000, "//" + "@" * 100_000]} == {None}
