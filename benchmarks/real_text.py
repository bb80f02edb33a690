"""Build the benchmark corpus: about 300 MB of real text from Debian's documentation packages.

It holds prose and code in many languages, true near-duplicates, and many distinct pages that share boilerplate.
"""

import argparse
import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import zstandard
from selectolax.lexbor import LexborHTMLParser

# The versioned names are those of Debian 12.
PACKAGES = (
    "debian-handbook",
    "linux-doc-6.1",
    "manpages",
    "manpages-de",
    "manpages-dev",
    "manpages-ja",
    "manpages-ru",
    "manpages-zh",
    "perl-doc",
    "postgresql-doc-15",
    "python3.11-doc",
    "rust-doc",
)
SHARD_COUNT = 8
SEED = 0
OWN_DATA = 'pass DATA=folder, a folder of .jsonl.zst files whose records have "id" and "text"'


def build(folder: Path) -> list[Path]:
    """The corpus's shards in `folder`, built unless they are all there."""
    shards = [folder / f"part-{number}.jsonl.zst" for number in range(SHARD_COUNT)]
    if all(shard.exists() for shard in shards):
        return shards
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        raise SystemExit(f"building the benchmark corpus needs Debian's apt-get and dpkg; without them, {OWN_DATA}")

    lines = [line for package in PACKAGES for line in _lines_of(package)]
    random.Random(SEED).shuffle(lines)
    folder.mkdir(parents=True, exist_ok=True)
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    for number, shard in enumerate(shards):
        # Renamed into place, so that a shard that exists is whole.
        scratch = shard.with_suffix(".partial")
        scratch.write_bytes(compressor.compress(b"".join(lines[number::SHARD_COUNT])))
        scratch.replace(shard)
    return shards


def _lines_of(package: str) -> Iterator[bytes]:
    """One JSON line for each document of a package."""
    print(f"reading {package}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        root = unpack(package, Path(scratch))
        for path in sorted(root.rglob("*")):
            if path.is_symlink() or not path.is_file():
                continue
            name = path.relative_to(scratch)
            text = _text_of(path, is_manual="man" in name.parts)
            if text.strip():
                yield json.dumps({"id": name.as_posix(), "text": text}, ensure_ascii=False).encode() + b"\n"


def unpack(package: str, scratch: Path) -> Path:
    """Fetch and extract a package without installing it, which needs no root."""
    download = subprocess.run(["apt-get", "download", package], cwd=scratch, capture_output=True, text=True)
    if download.returncode:
        raise SystemExit(
            f"apt-get cannot download {package} ({download.stderr.strip()}); "
            f"run `apt-get update` on Debian 12, or {OWN_DATA}"
        )
    (archive,) = scratch.glob("*.deb")
    subprocess.run(["dpkg", "-x", archive, scratch / package], check=True)
    return scratch / package


def _text_of(path: Path, is_manual: bool) -> str:
    """The text of a page, a manual or a documentation source; empty for any other file."""
    match path.suffixes[-2:]:
        case [*_, ".html"]:
            return _visible_text(path.read_bytes())
        case [*_, ".pod"] | [".rst", ".txt"]:
            return path.read_bytes().decode(errors="replace")
        case [*inner, ".gz"] if is_manual or inner == [".rst"]:
            return gzip.decompress(path.read_bytes()).decode(errors="replace")
        case _:
            return ""


def _visible_text(html: bytes) -> str:
    page = LexborHTMLParser(html)
    page.strip_tags(["script", "style"])
    if page.body is None:
        return ""
    return "\n".join(filter(None, map(str.rstrip, page.body.text().splitlines())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(*build(parser.parse_args().folder), sep="\n")
