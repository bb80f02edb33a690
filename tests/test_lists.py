"""Lists, folders and globs as people type them."""

import gzip
import hashlib
from pathlib import Path

import pytest

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.net import lists, retry
from corpus_cli.core.settings import DownloadSettings, Network, ReadSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.download import download
from tests.servers.base import Server

SHA256 = hashlib.sha256(b"a.jsonl").hexdigest()


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)


def make(*names, folder="."):
    """Files that each hold their own name."""
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(name)


def take(*sources, notes=None, **settings):
    """What each shard holds."""
    told = [] if notes is None else notes
    settings = DownloadSettings(sources, network=Network(retries=2), **settings)
    manifest = download(Workspace("data"), settings, progress=told.append).manifest
    return [Path("data", shard.path).read_text() for shard in manifest.shards]


@pytest.mark.parametrize(
    "text",
    [
        "a.jsonl\nb c.jsonl",
        "\ufeffa.jsonl\r\nb c.jsonl\r\n",
        "a.jsonl\rb c.jsonl\r",
        "\n# shards\n\n  a.jsonl\t # the first\n \n\u00a0b c.jsonl  \n",
        "a.jsonl\n./a.jsonl\nb c.jsonl\n../[lists]/a.jsonl\n",
        '"a.jsonl"\n"b c.jsonl"\n',
        f"a.jsonl  {SHA256}\nb c.jsonl\n",
        f"a.jsonl\tsha256:{SHA256.upper()}\nb c.jsonl\n",
        "*.jsonl\n",
        "FOLDER/a.jsonl\nFOLDER/b%20c.jsonl\n",
    ],
)
def test_a_list_is_read_as_typed_with_paths_relative_to_it(tmp_path, text):
    make("a.jsonl", "b c.jsonl", folder="[lists]")
    Path("[lists]/urls.txt").write_bytes(text.replace("FOLDER", (tmp_path / "[lists]").as_uri()).encode())
    assert take("[lists]/urls.txt") == ["a.jsonl", "b c.jsonl"]


@pytest.mark.parametrize(
    "line",
    [
        "url",
        "gone.jsonl",
        "*.none",
        "ftp://127.0.0.1/a",
        "http://",
        "hf://name",
        "URL/a b",
        "URL/a,URL/b",
        "URL/a abc1",
    ],
)
def test_a_line_that_is_no_source_is_named_before_anything_is_fetched(line):
    seen = []
    with Server(lambda exchange: (seen.append(exchange.path), exchange.reply(200))) as server:
        Path("urls.txt").write_text(f"URL/a\n\n{line}\n".replace("URL", server.url))
        with pytest.raises(UsageError, match=r"urls\.txt, line 3: "):
            take("urls.txt")
    assert not seen


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# nothing\n", "no source in"),
        ("a.jsonl".encode("utf-16"), "UTF-8"),
        (f"a.jsonl {'0' * 64}".encode(), f"its sha256 is {SHA256}"),
        (f"a.jsonl {SHA256}\na.jsonl {'0' * 64}".encode(), "different hashes"),
        (f"*.jsonl {SHA256}".encode(), "not the one file"),
    ],
)
def test_a_list_that_cannot_be_followed_says_why(content, message):
    make("a.jsonl", "b.jsonl")
    Path("urls.txt").write_bytes(content)
    with pytest.raises(CorpusError, match=message):
        take("urls.txt")


def test_urls_with_one_file_name_stay_apart_and_repeats_are_taken_once():
    paths = ["/x/a.jsonl", "/y/a.jsonl", "/y/a.jsonl?id=1", "/y/a.jsonl?id=2", "/z/..%2F..%2Fa.jsonl"]
    with Server(lambda exchange: exchange.reply(200, exchange.path.encode())) as server:
        assert take(*(server.url + path for path in paths + paths)) == paths
        names = [shard.name for shard in Workspace("data").downloaded().shards]
        assert names == ["a.jsonl", "a~2.jsonl", "a~3.jsonl", "a~4.jsonl", "a~5.jsonl"]
        assert take(*(server.url + path for path in paths[:1] + paths), limit=2) == paths[:2]


@pytest.mark.parametrize("way", ["plain", "cut once", "gzip"])
def test_a_list_on_a_server_is_taken_whole(way):
    def answer(exchange):
        if "urls.txt" not in exchange.path:
            return exchange.reply(200, exchange.path.encode())
        exchange.wfile.write(b"HTTP/1.0 200 OK\r\n" + (answers.pop() if len(answers) > 1 else answers[0]))
        exchange.close_connection = True

    with Server(answer) as server:
        first, second = f"{server.url}/a\n".encode(), f"{server.url}/b\n".encode()
        whole = b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(first + second) if way == "gzip" else None
        answers = [whole or b"\r\n" + first + second] + [b"\r\n" + first] * (way == "cut once")
        assert take(f"{server.url}/urls.txt?Signature=1") == ["/a", "/b"]


def test_a_list_on_a_server_may_not_name_local_files(tmp_path):
    make("a.jsonl")
    listed = bytes(tmp_path / "a.jsonl")
    with Server(lambda exchange: exchange.reply(200, listed)) as server, pytest.raises(UsageError, match="line 1"):
        take(f"{server.url}/urls.txt")


def test_a_folder_gives_its_data_in_order_and_says_what_it_leaves_out():
    make("b.jsonl", "a/z.txt", "a.jsonl", "README.md", ".DS_Store", ".git/config", "_SUCCESS", folder=".store/set")
    Path(".store/set/a/up").symlink_to("..")
    Path(".store/set/a/z.txt").write_text("Prose.")
    notes = []
    assert take(".store/set", notes=notes) == ["a.jsonl", "Prose.", "b.jsonl"]
    assert [note for note in notes if "README.md" in str(note)]
    assert take(".store/set/*.jsonl") == ["a.jsonl", "b.jsonl"]
    assert take(".store/set/**/*.txt") == ["Prose."]
    assert take(".store/set/README.md") == ["README.md"]


@pytest.mark.parametrize("source", [".", "data", "data/*", "**/*.jsonl"])
def test_a_workspace_among_the_sources_is_not_read_into_itself(source):
    make("data/a.jsonl")
    assert [take(source), take(source)] == [["data/a.jsonl"]] * 2


def test_sources_in_the_workspaces_raw_folder_are_refused():
    make("data/raw/a.jsonl")
    with pytest.raises(UsageError, match="another --dir"):
        take("data/raw/*.jsonl")


PROSE = "It was late, and/or dark.\n\nSee https://127.0.0.1/a for more, she said.\n* * *\n12/03/2024\nThe end\n"


@pytest.mark.parametrize(
    "text", [PROSE, PROSE + "word " * 400_000, '{"text": "a/b.txt"}\n'], ids=["short", "long", "jsonl"]
)
def test_a_txt_in_which_no_line_looks_like_a_source_is_data(text, hub, monkeypatch):
    monkeypatch.setattr(lists, "MAX_LIST", 1 << 20)
    Path("a.txt").write_text(text)
    hub.publish("org/text", {"a.txt": text.encode()})
    with Server(lambda exchange: exchange.reply(200, text.encode())) as server:
        for source in ("a.txt", f"{server.url}/a.txt", "hf://datasets/org/text/a.txt"):
            assert take(source, notes=(notes := [])) == [text]
            assert [note for note in notes if "Taken as data" in str(note)]


@pytest.mark.parametrize("line", ["https://127.0.0.1/a", "shards/a.jsonl", "folder"])
def test_a_doubtful_txt_is_an_error_and_both_ways_out_work(line):
    Path("folder").mkdir()
    Path("a.txt").write_text(text := f"{PROSE}{line}\n")
    with pytest.raises(UsageError, match=r"a\.txt, line 1: .*line 7 looks like a source.*--separator.*in a list"):
        take("a.txt")
    assert take("a.txt", read=ReadSettings(separator="line")) == [text]
    Path("urls.txt").write_text("a.txt")
    assert take("urls.txt") == take("urls.txt", read=ReadSettings(separator="line")) == [text]


def test_a_long_list_on_a_server_is_read_to_its_end():
    text = "".join(f"s3://bucket/{'x' * 1000}/{index}\n" for index in range(1500))
    with Server(lambda exchange: exchange.reply(200, text.encode())) as server:
        assert [entry.source for entry in lists.read_entries([f"{server.url}/a.txt"], Network())] == text.split()


def test_relative_lines_lead_from_the_base_url_or_the_root_of_their_server():
    paths = gzip.compress(b"crawl/1/a.wet.gz\ncrawl/b.wet.gz\n")
    Path("wet.paths.gz").write_bytes(paths)
    Path("urls.txt").write_text("first\n./second\n")
    Path("outer.txt").write_text("wet.paths.gz\n")

    def answer(exchange):
        exchange.reply(200, paths if "paths" in exchange.path else b"at " + exchange.path.encode() + b" it is")

    def fetched(*sources, **settings):
        return [content.split()[1] for content in take(*sources, **settings)]

    with Server(answer) as server:
        assert fetched(f"{server.url}/crawl/wet.paths.gz") == ["/crawl/1/a.wet.gz", "/crawl/b.wet.gz"]
        assert fetched("wet.paths.gz", base_url=f"{server.url}/m") == ["/m/crawl/1/a.wet.gz", "/m/crawl/b.wet.gz"]
        assert fetched("urls.txt", base_url=f"{server.url}/?version=2") == ["/first?version=2", "/second?version=2"]
    for source in ("wet.paths.gz", "outer.txt"):
        with pytest.raises(UsageError, match=r"wet\.paths\.gz.*--base-url"):
            take(source)
    with pytest.raises(UsageError, match="--base-url must begin"):
        take("urls.txt", base_url="example.org")
