"""One huge file on one worker and on two."""

import shutil
from functools import partial
from pathlib import Path

import zstandard

from benchmarks.measure import CORPUS, Data, Run, afresh, best, figure, run
from benchmarks.stages import enciphered

SIZE = 1_500_000_000
ROUNDS = 2
TARGET = 1.6


def _write(data: Data, path: Path) -> None:
    """The text, and as many enciphered copies of its shards as it takes."""
    piece = path.with_name("piece.zst")
    with path.open("wb") as file:
        for shift, shard in ((shift, shard) for shift in range(26) for shard in data.shards):
            with zstandard.open(enciphered(shard, shift, piece), "rb") as lines:
                shutil.copyfileobj(lines, file)
            if file.tell() >= SIZE:
                break
    piece.unlink()


def _compare(data: Data, source: Path) -> None:
    workspace, hashes = data.scratch(), set()
    stages = {"dedup": (), "tokenize": ("--tokenizer", data.tokenizer)}

    def stage(name: str, workers: int) -> Run:
        if name == "download":
            shutil.rmtree(workspace)
            return run(*CORPUS, "download", source, "--no-dedup", "--dir", workspace, "--workers", workers)
        done = afresh(name, workspace, *stages[name], "--workers", workers)
        hashes.add((name, done.output["manifest_sha256"]))
        return done

    names = ["download", *stages]
    runs = best(*(partial(stage, name, workers) for workers in (1, 2) for name in names), rounds=ROUNDS)
    one, two = runs[: len(names)], runs[len(names) :]
    if len(hashes) != len(stages):
        raise SystemExit(f"one worker and two give different manifests: {sorted(hashes)}")
    alone = sum(done.wall for done in one)
    figure(f"{source.name}: download, dedup and tokenize, one worker", alone, "s")
    figure("  two workers against one", alone / sum(done.wall for done in two), "times", least=TARGET)
    for name, single, double in zip(stages, one[1:], two[1:]):
        figure(f"  {name}, one worker", single.wall, "s")
        figure("    two workers against one", single.wall / double.wall, "times", least=TARGET)
        figure("    CPU time of two workers against one", double.cpu / single.cpu, "times")
        figure("    peak memory", max(single.mib, double.mib), "MiB", most=1024)
    shutil.rmtree(workspace)


def huge_file(data: Data) -> None:
    """One JSONL file of 1.5 GB, plain and as one zstd frame, in wall time."""
    folder = data.scratch()
    _write(data, plain := folder / "huge.jsonl")
    with plain.open("rb") as lines, zstandard.open(packed := folder / "huge.jsonl.zst", "wb") as file:
        shutil.copyfileobj(lines, file)
    figure("JSONL", plain.stat().st_size / 1e6, "MB")
    for source in (plain, packed):
        _compare(data, source)
    shutil.rmtree(folder)
