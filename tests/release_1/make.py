"""Make the fixtures in an empty folder: `python make.py FOLDER`."""

import gzip
import io
import json
import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from loader import SlidingWindowDataset, TokenLoader, make_dataloader
from tests.support import corpus, jsonl, prose, summary

runs = runpy.run_path(str(Path(__file__).with_name("__init__.py")))
folder = Path(sys.argv[1]).resolve()
sources, workspace = folder / "sources", folder / "workspace"
(sources / "shards").mkdir(parents=True)
(sources / "notes").mkdir()
texts = prose(1, 48, (20, 50))
near = [text + " Again." for text in texts[:6]]
(sources / "shards/a.jsonl").write_bytes(jsonl([*texts[:12], near[0], " ", texts[1]]))
(sources / "shards/b.jsonl.zst").write_bytes(zstandard.compress(jsonl(texts[12:22] + near[2:4])))
pq.write_table(pa.table({"text": texts[22:40] + near[4:]}), sources / "shards/c.parquet", row_group_size=4)
(sources / "d.json.gz").write_bytes(gzip.compress(json.dumps([{"text": text} for text in texts[40:42]]).encode()))
with tarfile.open(sources / "e.tar.gz", "w:gz") as archive:
    for name, text in (("2.txt", texts[42]), ("2.json", '{"n": 2}'), ("1.txt", texts[43])):
        member = tarfile.TarInfo(name)
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text.encode()))
wet = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
(sources / "f.wet").write_bytes("".join(wet.format(len(text), text) for text in texts[44:46]).encode())
(sources / "notes/one.txt").write_text(texts[46])
(sources / "notes/two.md").write_text(texts[47])
(sources / "bad.jsonl").write_bytes(jsonl(["One record here is sound."] * 3) + b'{"text": 5}\n')
(folder / "eval.jsonl").write_text(json.dumps({"question": " ".join(texts[14].split()[:15])}) + "\n")
(folder / "recipe.toml").write_text("""[download]
sources = ["sources/shards", "sources/d.json.gz", "sources/e.tar.gz",
           "sources/f.wet", "sources/notes", "sources/bad.jsonl"]
max-bad-fraction = 0.3

[dedup]
threshold = 0.7
num-perm = 32
bands = 16
decontaminate = ["eval.jsonl"]

[tokenize]
tokenizer = "bytes"
bos-token = "<bos>"
validation-fraction = 0.15
""")
here = ("--dir", workspace)
corpus("build", folder / "recipe.toml", *here)
corpus("restore", "a.jsonl:13", "c.parquet:19", *here)
corpus("tokenize", *here)
corpus("prune", "--yes", *here)
corpus("pin", folder / "workspace.lock", *here)
corpus("export", "--format", "megatron", "--out", folder / "megatron", *here)
corpus("export", "--out", folder / "jsonl", *here)
exported = b"".join(zstandard.open(path).read() for path in sorted((folder / "jsonl").iterdir()))
expected = {
    "status": summary("status", *here),
    "explain": {name: summary("explain", name, *here) for name in ("a.jsonl:1", "a.jsonl:14", "a.jsonl:15", "1:3")},
    "records": list(map(json.loads, exported.splitlines())),
    "windows": runs["digest"](make_dataloader(SlidingWindowDataset(workspace, 32, 5), 4, base_seed=1, epoch=2)),
    "loaders": {},
}

runs["write_many_files"](folder / "many")
corpus("download", folder / "many", "--no-dedup", "--dir", folder / "unpacked")
corpus("tokenize", "--tokenizer", "bytes", "--dir", folder / "unpacked")
corpus("pin", folder / "many.lock", "--dir", folder / "unpacked")

arguments = runs["loaders"](folder)
for name in arguments:
    batches = TokenLoader(**arguments[name])
    if name == "remixed":
        batches.load_state_dict(expected["loaders"]["phased"]["state"], remix=True)
    first = runs["digest"](batches, 37)
    expected["loaders"][name] = {"first": first, "state": batches.state_dict(), "next": runs["digest"](batches)}
(folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
for name in ("cache", "jsonl", "many", "unpacked"):
    shutil.rmtree(folder / name)
