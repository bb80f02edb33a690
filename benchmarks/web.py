"""From WARC to filtered text: against a bare loop of the same libraries, and against datatrove's pipeline.

As a module it is the bare loop: `python -m benchmarks.web FILE...`.
"""

import gzip
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.measure import Data, Run

TIMED_BYTES = (
    64 * 10**6
)  # Of compressed WARC, in each of five shards. Together they are a third of one file of Common Crawl.
SAMPLE_PAGES = 300  # What datatrove gets through in a minute.
STEPS = ("--language", "en", "--rules", "fineweb", "--mask-pii")


def bare_loop(paths: list[str]) -> None:
    from fastwarc.warc import ArchiveIterator, WarcRecordType
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding

    pages = html = text = 0
    for path in paths:
        with open(path, "rb") as file:
            for record in ArchiveIterator(file, WarcRecordType.response):
                if record.http_headers.status_code == 200 and record.http_content_type == "text/html":
                    page = bytes_to_str(data := record.reader.read(), record.http_charset or detect_encoding(data))
                    found = extract_plain_text(
                        page, main_content=True, alt_texts=False, list_bullets=False, comments=False
                    )
                    pages, html, text = pages + 1, html + len(data), text + len(found.encode())
    print(json.dumps({"pages": pages, "html": html, "text": text}))


def _record(kind: str, url: str, block: bytes) -> bytes:
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Date: 2024-01-01T00:00:00Z\r\nWARC-Record-ID: <{url}>\r\n"
    head += f"WARC-Target-URI: {url}\r\nWARC-Identified-Payload-Type: text/html\r\n"
    head += f"Content-Type: application/http; msgtype={kind}\r\nContent-Length: {len(block)}\r\n\r\n"
    return gzip.compress(head.encode() + block + b"\r\n\r\n", 6)


def _responses(data: "Data") -> list[bytes]:
    """Compressed records, as many as one shard takes: of the user's WARC files, or of Debian's documentation."""
    from fastwarc.warc import ArchiveIterator, WarcRecordType

    from benchmarks import real_text

    head, records, size = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n", [], 0
    if data.warc:
        pages = (
            (record.headers["WARC-Target-URI"], record.reader.read())
            for path in sorted(data.warc.glob("*.warc*"))
            for record in ArchiveIterator(str(path), WarcRecordType.response, parse_http=False, fsspec_args=False)
        )
    else:
        print("  Documentation is not like the web: give real pages with WARC=folder.")
        paths = sorted(real_text.unpack("debian-handbook", data.scratch()).rglob("*.html"))
        pages = ((f"https://docs.example/{n}", head + path.read_bytes()) for n, path in enumerate(paths))
    for url, block in pages:
        records.append(_record("response", url, block))
        if (size := size + len(records[-1])) >= TIMED_BYTES:
            break
    return records


def _shard(data: "Data", name: str, records: list[bytes]) -> Path:
    """Each has a first record of its own, or the others would reuse the work on the first."""
    (path := data.scratch() / f"{name}.warc.gz").write_bytes(b"".join([_record("warcinfo", name, b""), *records]))
    return path


def _ours(data: "Data", shards: list[Path], *flags: str) -> "Run":
    from benchmarks.measure import CORPUS, Run, run

    here = ("--no-dedup", "--workers", 1, "--dir", data.scratch(), "--json")
    first, second = run(*CORPUS, "download", *shards, *here, *flags), run(*CORPUS, "filter", *STEPS, *here)
    sizes = {
        name: sum(f.stat().st_size for f in here[4].glob(f"{name}/*")) for name in ("filter/kept", "filter/measures")
    }
    return Run(first.cpu + second.cpu, first.wall + second.wall, max(first.mib, second.mib), second.output | sizes)


def web_peers(data: "Data") -> None:
    """From WARC to filtered text, on one core. The CPU time is that of both commands and all their processes."""
    from benchmarks.compare import peer
    from benchmarks.measure import best, figure, module

    records = _responses(data)
    shards = [_shard(data, name, records) for name in "abcde"]
    sample = _shard(data, "sample", records[:: max(1, len(records) // SAMPLE_PAGES)])
    _ours(data, [_shard(data, "few", records[:9])])  # It compiles the kernels, if they are new.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # Or the extractor's process would take a second one.
    bare, ours = best(lambda: module("web", *shards), lambda: _ours(data, shards, "--discard-raw"), rounds=2)
    os.sched_setaffinity(0, cores)
    pages, html = bare.output["pages"], bare.output["html"]
    figure(
        f"a bare loop, on {pages:,} pages: {html / 1e6:.0f} MB of HTML, {bare.output['text'] / 1e6:.0f} of text",
        bare.cpu,
        "CPU s",
    )
    figure(f"corpus, which keeps {ours.output['kept']:,}", ours.cpu, "CPU s")
    figure("  against the bare loop", ours.cpu / bare.cpu, "times", most=1.3)
    figure("  peak memory", ours.mib, "MiB", most=1024)
    figure("  disk for each kept page", ours.output["filter/kept"] / max(1, ours.output["kept"]), "bytes")
    figure("  disk for each page's measures", ours.output["filter/measures"] / pages, "bytes")

    scale = html / module("web", sample).output["html"]
    theirs = {
        name: scale * peer(data, "datatrove", "web_datatrove", name, sample).output["cpu"]
        for name in ("trafilatura", "resiliparse")
    }
    figure("datatrove, on a sample and scaled by bytes of HTML", theirs["trafilatura"], "CPU s")
    figure("  against corpus", theirs["trafilatura"] / ours.cpu, "times", least=20)
    figure(
        "  the extractor's part of that: datatrove against itself with resiliparse",
        theirs["trafilatura"] / theirs["resiliparse"],
        "times",
    )
    figure("  the rest: datatrove with resiliparse against corpus", theirs["resiliparse"] / ours.cpu, "times")
    slow = _ours(data, [sample], "--extractor", "trafilatura")
    figure("corpus with --extractor trafilatura, on the sample and scaled", scale * slow.cpu, "CPU s")


if __name__ == "__main__":
    bare_loop(sys.argv[1:])
