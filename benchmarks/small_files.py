"""A folder of many small files, against the same text in one file."""

import io
import json
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import zstandard

from benchmarks.measure import CORPUS, Data, Run, best, figure, run

FILES = 100_000
CHARACTERS = 1000  # In each.


def _pieces(data: Data) -> Iterator[str]:
    for shard in cycle(data.shards):
        with zstandard.open(shard) if shard.suffix == ".zst" else shard.open("rb") as stream:
            for line in io.BufferedReader(stream):
                # A NUL makes a file binary, and a file loses a BOM that it begins with.
                text = json.loads(line)["text"].replace("\0", "").replace("\ufeff", "")
                yield from (text[start : start + CHARACTERS] for start in range(0, len(text) - CHARACTERS, CHARACTERS))


def _prepare(data: Data, source: Path, workspace: Path) -> Run:
    shutil.rmtree(workspace, ignore_errors=True)
    here = ("--dir", workspace, "--workers", 1, "--json")
    runs = run(*CORPUS, "download", source, *here), run(*CORPUS, "tokenize", "--tokenizer", data.tokenizer, *here)
    return Run(sum(r.cpu for r in runs), sum(r.wall for r in runs), max(r.mib for r in runs), runs[-1].output)


def small_files(data: Data) -> None:
    """100,000 files of 1,000 characters, through download, dedup and tokenize."""
    work = data.scratch()
    folder, one = work / "files", work / "one.jsonl"
    with one.open("w") as lines:
        for number, text in enumerate(islice(_pieces(data), FILES)):
            path = folder / f"{number // 1000:03}" / f"{number:06}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
            lines.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    many, single = best(partial(_prepare, data, folder, work / "a"), partial(_prepare, data, one, work / "b"), rounds=2)
    if many.output["tokens"] != single.output["tokens"]:
        raise SystemExit(f"the folder gave {many.output['tokens']:,} tokens, and the file {single.output['tokens']:,}")
    figure("as one JSONL file", single.cpu, "CPU s")
    figure("as a folder", many.cpu, "CPU s")
    figure("  against the file", many.cpu / single.cpu, "times", most=3)
    figure("  peak memory", many.mib, "MiB", most=500)
    figure("  files in the workspace", sum(path.is_file() for path in (work / "a").rglob("*")), most=300)
    figure("  download again, with nothing changed", run(*CORPUS, "download", folder, "--dir", work / "a").cpu, "CPU s")
    shutil.rmtree(work)
