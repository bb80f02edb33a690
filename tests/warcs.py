"""Small WARC files in Common Crawl's layout, and a spy on the extractor."""

import gzip
import os
import random
import uuid

WORDS = ["river", "garden", "window", "market", "teacher", "harbour", "winter", "letter", "kitchen", "village"]
VERBS = ["crosses", "follows", "reaches", "shelters", "remembers", "describes", "surrounds", "welcomes"]
# The extractor's process imports it at its start. It logs each page's title, and crashes on one that asks for it.
SPY = """
import os, signal, sys
if sys.orig_argv[-2].endswith("worker.py"):
    from resiliparse.extract import html2text
    def spied(tree, real=html2text.extract_plain_text, **options):
        with open(os.environ["SPY_LOG"], "a") as log:
            log.write((tree.title or "") + "\\n")
        if tree.title in ("SIGSEGV", "SIGKILL"):
            os.kill(os.getpid(), signal.Signals[tree.title])
        return real(tree, **options)
    html2text.extract_plain_text = spied
"""


def spy(folder, monkeypatch):
    """A function that gives the titles of the pages that were extracted since it was last called."""
    (folder := folder / "spy").mkdir()
    (folder / "sitecustomize.py").write_text(SPY)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("SPY_LOG", str(log := folder / "log"))

    def titles():
        seen = list(filter(None, log.read_text().splitlines())) if log.exists() else []
        log.unlink(missing_ok=True)
        return seen

    return titles


def paragraphs(seed, count=8):
    """English enough to pass FineWeb's rules."""
    rng = random.Random(seed)

    def sentence():
        a, b, c, d = (f"{rng.choice(WORDS)}{rng.choice(['s', 'ing', 'ed', 'ers', 'ness', ''])}" for _ in range(4))
        first, second = rng.sample(["of the", "with that", "and their", "to those", "from which", "through this"], 2)
        return f"The {a} {first} {b} {rng.choice(VERBS)} {rng.randrange(10**4)} {c} {second} {d}."

    return [" ".join(sentence() for _ in range(2)) for _ in range(count)]


def page(lines, title="page", head=""):
    menu = "<nav><a href='/'>Home</a> <a href='/shop'>Shop</a></nav>"
    article = "".join(f"<p>{line}</p>" for line in lines)
    return f"<html><head>{head}<title>{title}</title></head><body>{menu}<main>{article}</main></body></html>"


def record(kind, url, block, **more):
    headers = {"WARC-Type": kind, "WARC-Date": "2024-05-18T01:58:10Z", "WARC-Target-URI": url}
    headers["WARC-Record-ID"] = f"<{uuid.uuid5(uuid.NAMESPACE_URL, kind + url).urn}>"
    headers["Content-Type"] = f"application/http; msgtype={kind}"
    headers |= {name.replace("_", "-"): value for name, value in more.items()} | {"Content-Length": len(block)}
    return (
        "".join(["WARC/1.0\r\n", *(f"{k}: {v}\r\n" for k, v in headers.items()), "\r\n"]).encode() + block + b"\r\n" * 2
    )


def response(url, body, status="200 OK", http="Content-Type: text/html; charset=utf-8", **more):
    body = body.encode() if isinstance(body, str) else body
    return record("response", url, f"HTTP/1.1 {status}\r\n{http}\r\n\r\n".encode() + body, **more)


def warc(responses, compress=True):
    records = [record("warcinfo", "", b"software: test\r\n", Content_Type="application/warc-fields")]
    for one in responses:
        records += [record("request", "", b"GET / HTTP/1.1\r\n\r\n"), one, record("metadata", "", b"ms: 1\r\n")]
    return b"".join(gzip.compress(one, mtime=0) if compress else one for one in records)


def crawl(shards=4, pages=12):
    """WARC files by name. Each has good pages, one with an address, a copy, a short one, a blocked one and an image."""
    files = {}
    for shard in range(shards):
        its = [(f"site{shard}.example/{n}", paragraphs(shard * 100 + n)) for n in range(pages)]
        its[0][1].append(f"Write to the teacher of that village at anna{shard}@mail.com with every letter.")
        its.insert(2, (f"copy.example/{shard}", paragraphs(1)))
        its.insert(4, (f"short.example/{shard}", paragraphs(-shard - 1, 1)))
        its.insert(6, (f"spam.example/{shard}", paragraphs(shard * 100 + 99)))
        responses = [response(f"https://{url}", page(lines, url)) for url, lines in its]
        responses.insert(1, response("https://site.example/logo.png", b"\x89PNG", http="Content-Type: image/png"))
        files[f"part-{shard}.warc.gz"] = warc(responses)
    return files
