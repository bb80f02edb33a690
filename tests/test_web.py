"""From WARC files and HTML to main text."""

import csv
import gzip
import io
import json
import random
import tarfile
import zlib

import pyarrow as pa
import pytest
import zstandard
from warcio import ArchiveIterator

import corpus_cli as api
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.text.documents import records_of
from corpus_cli.core.text.records import Page, Request
from corpus_cli.core.web import extractor
from tests import warcs
from tests.support import corpus, summary
from tests.warcs import page, paragraphs, record, response, warc


def text_of(lines):
    return "\n\n".join(lines)


def taken(folder, files, **read):
    (folder / "in").mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / "in" / name).write_bytes(data.encode() if isinstance(data, str) else data)
    sources = tuple(str(folder / "in" / name) for name in files)
    workspace = api.Workspace(folder / "data")
    api.download(workspace, api.DownloadSettings(sources, api.ReadSettings(**read), dedup=False))
    return workspace


def exported(workspace):
    files = api.export(workspace, "jsonl", workspace.root / "export")
    return [json.loads(line) for path in files for line in lines_of(path)]


def lines_of(path):
    with zstandard.open(path, "rb") if path.suffix == ".zst" else path.open("rb") as file:
        return file.read().splitlines()


def skipped(workspace):
    api.tokenize(workspace, api.TokenizeSettings("bytes"))
    with (workspace.manifests / "skipped.csv").open() as table:
        return {int(row["record"]): row["reason"] for row in csv.DictReader(table)}


def test_pages_become_main_text_and_every_other_capture_is_counted_by_reason(tmp_path):
    good, html = paragraphs(1), page(paragraphs(2))
    captures = {
        None: response("https://a.example/", page(good)),
        "not_200": response("https://a.example/gone", html, "404 Not Found"),
        "not_html": response("https://a.example/a.pdf", b"%PDF", WARC_Identified_Payload_Type="application/pdf"),
        "truncated": response("https://a.example/long", html, WARC_Truncated="length"),
        "undecodable": response("https://a.example/z", "junk", http="Content-Type: text/html\r\nContent-Encoding: xz"),
        "revisit": record("revisit", "https://a.example/", b""),
        "no_main_text": response("https://a.example/empty", page([])),
        "too_large": response("https://a.example/huge", page(["word " * 2_200_000])),
        "too_complex": response("https://a.example/deep", "<div>" * 20_000 + "text"),
    }
    (source := tmp_path / "a.warc.gz").write_bytes(warc(captures.values()))
    reasons = dict.fromkeys(list(captures)[1:], 1)
    assert summary("download", source, "--dir", tmp_path / "data")["dedup"]["blank_reasons"] == reasons
    workspace = api.Workspace(tmp_path / "data")
    ledger = api.status(workspace).ledger
    assert ledger | reasons | {"records": 9, "blank": 8, "bad": 0, "documents": 1} == ledger
    assert skipped(workspace) == dict(enumerate(reasons, 2))
    [found] = exported(workspace)
    assert found.pop("id").startswith("<urn:uuid:")
    assert found == {"text": text_of(good), "url": "https://a.example/", "date": "2024-05-18T01:58:10Z"}
    assert api.explain(workspace, "a.warc.gz:2").reason == "not_200"


@pytest.mark.parametrize("seed", range(4))
def test_captures_read_as_warcio_reads_them(seed):
    rng, responses = random.Random(seed), []
    for number in range(60):
        body, http = rng.randbytes(rng.choice([0, 9, 70_000])) + b"\r\n\r\nWARC/1.0\r\n", "Content-Type: text/html"
        if rng.random() < 0.3:
            body, http = gzip.compress(body), http + "\r\nContent-Encoding: gzip"
        if rng.random() < 0.3:
            body, http = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), http + "\r\nTransfer-Encoding: chunked"
        responses.append(
            response(f"https://a.example/{number}", body, rng.choice(["200 OK"] * 4 + ["301 Moved"]), http)
        )
    data = warc(responses, compress=seed % 2)
    expected = [
        (one.rec_headers["WARC-Target-URI"], one.rec_headers["WARC-Record-ID"], one.content_stream().read())
        for one in ArchiveIterator(io.BytesIO(data))
        if one.rec_type == "response" and one.http_headers.get_statuscode() == "200"
    ]
    batches = records_of(io.BytesIO(data), Request("a.warc", api.ReadSettings(), whole=True))
    pairs = [pair for records in batches for pair in zip(records.texts, records.fields)]
    assert [(its["url"], its["id"], text.html) for text, its in pairs if isinstance(text, Page)] == expected
    assert len(pairs) == 60 > len(expected) > 30


def test_a_page_is_taken_whole_or_not_at_all_whatever_its_headers_say():
    html = page(paragraphs(1, 40)).encode()
    packed, length = gzip.compress(html), f"Content-Length: {len(html)}"
    cases = [
        (html, "Content-Encoding: gzip\r\nTransfer-Encoding: chunked", html),  # The crawler unpacked it.
        (html, "Content-Encoding: UTF-8", html),
        (packed, "Content-Encoding: x-gzip", html),
        (packed, "Server: silent", html),
        (zlib.compress(html), "Content-Encoding: deflate", html),
        (pa.compress(html, "brotli", asbytes=True), "Content-Encoding: br", html),
        (packed[:900], f"Content-Encoding: gzip\r\nContent-Length: {len(packed)}", "truncated"),
        (html[:900], f"Content-Encoding: identity\r\n{length}", "truncated"),
        (packed[:900], "Content-Encoding: gzip", "undecodable"),
        (zlib.compress(html)[:900], "Content-Encoding: deflate", "undecodable"),
        (b"%x\r\n%b" % (len(html), html[:900]), "Transfer-Encoding: chunked", "undecodable"),
        (gzip.compress(bytes(11 << 20), 1), "Content-Encoding: gzip", "too_large"),
    ]
    responses = [response("https://a.b/", body, http=f"Content-Type: text/html\r\n{http}") for body, http, _ in cases]
    responses.append(response("https://a.b/", html[:900], WARC_Segment_Number=1))
    batches = records_of(io.BytesIO(warc(responses)), Request("a.warc", api.ReadSettings()))
    found = [text.html if isinstance(text, Page) else text.reason for records in batches for text in records.texts]
    assert found == [*(expected for *_, expected in cases), "truncated"]


def test_a_file_that_needs_a_zstd_dictionary_is_not_called_damaged():
    dictionary = zstandard.train_dictionary(1000, [page(paragraphs(n, 1)).encode() for n in range(50)])
    data = zstandard.ZstdCompressor(dict_data=dictionary).compress(warc([], compress=False))
    with pytest.raises(CorpusError, match="zstd dictionary; unpack it first"):
        list(records_of(io.BytesIO(data), Request("a.warc.zst", api.ReadSettings())))


def test_a_saved_page_is_known_behind_a_comment_or_a_declaration(tmp_path):
    (site := tmp_path / "site").mkdir()
    for name, start in {"a.php": "<!-- saved\nfrom -->\n", "b.aspx": '<?xml version="1.0"?>\n<!DOCTYPE html>'}.items():
        (site / name).write_text(start + page(paragraphs(1)))
    workspace = api.Workspace(tmp_path / "data")
    api.download(workspace, api.DownloadSettings((str(site),), api.ReadSettings(extract_html=True), dedup=False))
    assert [one["text"] for one in exported(workspace)] == [text_of(paragraphs(1))] * 2


def test_a_damaged_warc_file_is_an_error_wherever_it_is_cut():
    data = warc([response(f"https://a.example/{n}", page(paragraphs(n, 1))) for n in range(2)], compress=False)
    ends = {i + n for i in range(len(data)) if data.startswith(b"\r\n\r\nWARC/", i) for n in range(5)}
    broken = [data[:end] for end in range(400, len(data) - 4, 7) if end not in ends]
    for one in [*broken, data.replace(b"\r\nWARC/1.0\r\nWARC-Type: meta", b"\r\njunk", 1), gzip.compress(data)[:-30]]:
        with pytest.raises(CorpusError, match=r"a\.warc.*(truncated|damaged)"):
            list(records_of(io.BytesIO(one), Request("a.warc", api.ReadSettings())))


def test_a_page_reads_alike_in_any_charset(tmp_path):
    line = "Привет, это обычная страница о погоде и о том, как прошла неделя в нашем городе."
    plain, declared = page([line] * 3), page([line] * 3, head="<meta charset='koi8-r'>")
    responses = [
        response("https://a.example/1", plain.encode("cp1251"), http='Content-Type: Text/HTML; charset="windows-1251"'),
        response("https://a.example/2", declared.encode("koi8-r"), http="Content-Type: text/html"),
        response("https://a.example/3", plain.encode("cp1251"), http="Content-Type: text/html; charset=unheard-of"),
        response("https://a.example/4", plain.encode("utf-8-sig"), http="Content-Type: application/xhtml+xml"),
    ]
    assert [one["text"] for one in exported(taken(tmp_path, {"a.warc.gz": warc(responses)}))] == [
        text_of([line] * 3)
    ] * 4


def test_a_wrong_label_a_poor_guess_or_a_stray_byte_garbles_no_page(tmp_path):
    quoted = "It\u2019s a “plain” page of the café."
    cases = [
        (page(["Café"]).encode(), "", "Café"),
        (page([quoted], head="<meta charset=iso-8859-1>").encode(), "", quoted),
        (page([quoted]).encode("utf-8-sig"), "; charset=iso-8859-1", quoted),
        (page([quoted], head="<meta charset=utf-8>").encode() + b"<!-- \xe9 -->", "; charset=utf-8", quoted),
        (page([quoted]).encode("cp1252"), "; charset=utf-8", quoted),
    ]
    data = warc([response("https://a.b/", body, http=f"Content-Type: text/html{label}") for body, label, _ in cases])
    assert [one["text"] for one in exported(taken(tmp_path, {"a.warc.gz": data}))] == [text for *_, text in cases]


def test_a_page_that_would_stall_or_crash_the_extractor_costs_that_page_alone(tmp_path, monkeypatch):
    warcs.spy(tmp_path, monkeypatch)
    crowded = "<p " + " ".join(f"a{n}" for n in range(200_000)) + ">text"
    bodies = [page(paragraphs(1)), page(["text"], "SIGSEGV"), "<p>a" * 100_001, crowded, page(paragraphs(2))]
    workspace = taken(tmp_path, {"a.warc": warc([response("https://a.example/", body) for body in bodies], False)})
    assert skipped(workspace) == {2: "crashed", 3: "too_complex", 4: "too_complex"}
    assert [one["text"] for one in exported(workspace)] == [text_of(paragraphs(1)), text_of(paragraphs(2))]


def test_an_extractor_that_is_killed_or_broken_drops_no_page(tmp_path, monkeypatch):
    warcs.spy(tmp_path, monkeypatch)
    workspace = taken(tmp_path, {"a.warc": warc([response("https://a.example/", page(["text"], "SIGKILL"))])})
    with pytest.raises(CorpusError, match="extractor was killed"):
        exported(workspace)
    (tmp_path / "spy/resiliparse.py").write_text("raise ImportError")
    (tmp_path / "spy/sitecustomize.py").unlink()
    with pytest.raises(CorpusError, match="fails on the simplest page"):
        exported(workspace)


def test_each_page_is_extracted_once_and_a_blocked_one_never(tmp_path, monkeypatch):
    extracted, hashes = warcs.spy(tmp_path, monkeypatch), []
    urls = ["a.example/1", "spam.example/1", "spam.example/empty", "b.example/1"]
    data = warc([response(f"https://{url}", page(paragraphs(url) * ("empty" not in url), url)) for url in urls])
    (spam := tmp_path / "spam.txt").write_text("spam.example\n")
    (other := tmp_path / "b.txt").write_text("b.example\n")
    workspace = taken(tmp_path, {"a.warc.gz": data})
    for lists, titles, kept in [
        (spam, [urls[0], urls[3]], [urls[0], urls[3]]),
        (other, urls[1:3], urls[:2]),
        (spam, [], [urls[0], urls[3]]),
    ]:
        done = api.filter(workspace, api.FilterSettings(block_urls=(lists,), rules=("gopher",)))
        api.dedup(workspace)
        api.tokenize(workspace, api.TokenizeSettings("bytes"))
        assert [one["url"] for one in exported(workspace)] == [f"https://{url}" for url in kept]
        assert extracted() == titles
        hashes.append((done.reasons, api.status(workspace).stages))
    assert hashes[0] == hashes[2] and hashes[0][0] == {"blocked_url": 2}
    answer = api.explain(workspace, "https://spam.example/1")
    assert (answer.reason, answer.also_fails) == ("blocked_url", [])
    with pytest.raises(CorpusError, match="take it off the block list"):
        api.restore(workspace, ["a.warc.gz:2"])


def test_a_restored_page_that_is_blocked_later_is_never_tokenized_without_its_text(tmp_path):
    workspace = taken(tmp_path, {"a.warc": warc([response("https://a.example/", page(paragraphs(1)))])})
    api.filter(workspace, api.FilterSettings(where="bytes < 5"))
    api.restore(workspace, ["a.warc:1"])
    (tmp_path / "list.txt").write_text("a.example")
    api.filter(workspace, api.FilterSettings(block_urls=(tmp_path / "list.txt",)))
    with pytest.raises(CorpusError, match=r"restore --undo a\.warc:1"):
        api.tokenize(workspace, api.TokenizeSettings("bytes"))


def test_stored_pages_are_verified_mended_and_pruned(tmp_path):
    workspace = taken(tmp_path, {"a.warc": warc([response("https://a.example/", page(paragraphs(1)))])})
    records, [store] = exported(workspace), workspace.pages.glob("*.zst")
    store.write_bytes(store.read_bytes()[:-9] + bytes(9))
    with pytest.raises(CorpusError, match=store.name):
        api.verify(workspace)
    assert exported(workspace) == records and api.verify(workspace) == 2
    assert store not in api.unnamed_files(workspace)
    taken(tmp_path, {"b.warc": warc([response("https://a.example/", page(paragraphs(2)))])})
    assert store in api.prune(workspace)


def test_extract_html_takes_the_main_text_of_files_and_fields(tmp_path):
    lines, prose = [*paragraphs(1), "Café au lait is what that village drinks."], "if a <b and c> d:\n\n  pass"
    (site := tmp_path / "site").mkdir()
    (site / "a.html").write_bytes(page(lines, head="<meta charset=iso-8859-1>").encode("latin-1"))
    (site / "notes.md").write_text(prose)
    with tarfile.open(tmp_path / "site.tar", "w") as archive:
        archive.add(site, "site")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": page(lines), "n": 1}) + '\n{"text": "<br>"}\n')
    sources = [site, tmp_path / "site.tar", tmp_path / "rows.jsonl"]
    corpus("download", *sources, "--extract-html", "--no-dedup", "--dir", tmp_path / "data")
    records = exported(api.Workspace(tmp_path / "data"))
    assert [one["text"] for one in records] == [text_of(lines), prose] * 2 + [text_of(lines)]
    assert (records[0]["path"], records[-1]["n"]) == ("a.html", 1)


def test_trafilatura_gives_a_page_the_same_text_whatever_came_before(tmp_path):
    lines = paragraphs(1)
    data = warc([response(f"https://a.example/{n}", page(lines)) for n in range(6)])
    workspace = taken(tmp_path, {"a.warc.gz": data}, extractor="trafilatura")
    assert [one["text"] for one in exported(workspace)] == ["\n".join(lines)] * 6
    assert workspace.downloaded().shards[0].extractor == "trafilatura 2.4.0"


def test_a_lock_names_the_release_of_the_extractor_that_it_needs(tmp_path, monkeypatch):
    workspace = taken(tmp_path, {"a.warc": warc([response("https://a.example/", page(paragraphs(1)))])})
    api.tokenize(workspace, api.TokenizeSettings("bytes"))
    lock = api.pin(workspace, tmp_path / "a.lock")
    api.build(api.Workspace(tmp_path / "same", lock), api.recipe_of(lock))
    monkeypatch.setattr(extractor, "release_of", lambda name: "resiliparse 3.0.0")
    with pytest.raises(CorpusError, match=r"resiliparse 3\.0\.0 is installed.*pip install resiliparse==2\.1\.0"):
        api.build(api.Workspace(tmp_path / "other", lock), api.recipe_of(lock))


def test_the_loader_streams_a_warc_file(tmp_path):
    from loader import TokenLoader

    (source := tmp_path / "a.warc.gz").write_bytes(warc([response("https://a.example/", page(["word " * 99] * 9))]))
    batch = next(iter(TokenLoader(str(source), tokenizer="bytes", context_length=64, global_batch_size=1)))
    assert set(batch["input_ids"][0].tolist()) - {ord("\n")} == set(b"word ")
