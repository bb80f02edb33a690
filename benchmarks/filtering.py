"""FineWeb's rules against datatrove's: the same verdicts and text, in how much time and memory."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import zstandard

from benchmarks.compare import peer
from benchmarks.measure import CORPUS, Data, Run, best, figure, run

SAMPLE_BYTES = 16 * 10**6  # What datatrove gets through in a few minutes.
TIMED_BYTES = 100 * 10**6
SHARDS = 2
FILTER = ("filter", "--rules", "fineweb", "--no-dedup", "--workers", 1, "--json")


def _records(paths: list[Path]) -> Iterator[dict[str, str]]:
    for path in paths:
        opener = zstandard.open if path.suffix == ".zst" else open
        with opener(path, "rt", encoding="utf-8", newline="\n") as lines:
            yield from (json.loads(line) for line in lines if line.strip())


def _texts(data: Data, most_bytes: int) -> list[str]:
    """The first documents that are not blank."""
    texts = []
    for record in _records(data.shards):
        if record["text"].strip():
            texts.append(record["text"])
            most_bytes -= len(record["text"].encode())
        if most_bytes <= 0:
            break
    return texts


def _write_shards(data: Data, texts: list[str], least_bytes: int) -> tuple[list[Path], int]:
    """Shards that go round the texts until they are large enough, and their bytes of text. No two ids are equal."""
    folder, numbers, total = data.scratch(), count(), 0
    encoded = [(json.dumps(text, ensure_ascii=False).encode(), len(text.encode())) for text in texts]
    shards = [folder / f"part-{number}.jsonl.zst" for number in range(SHARDS)]
    for done, shard in enumerate(shards, 1):
        with zstandard.open(shard, "wb") as file:
            while total < least_bytes * done // SHARDS:
                number = next(numbers)
                text, size = encoded[number % len(encoded)]
                file.write(b'{"id":"%d","text":%s}\n' % (number, text))
                total += size
    return shards, total


def _filter(data: Data, shards: list[Path], *flags: str) -> Run:
    workspace = data.downloaded(shards)
    done = run(*CORPUS, *FILTER, "--dir", workspace, *flags)
    shutil.rmtree(workspace)
    return done


def _agreement(data: Data) -> float:
    """Compare the verdicts on a sample, and return datatrove's bytes a second."""
    texts, sample, verdicts = _texts(data, SAMPLE_BYTES), data.scratch() / "sample.jsonl", data.scratch() / "verdicts"
    sample.write_text("".join(json.dumps({"id": str(i), "text": text}) + "\n" for i, text in enumerate(texts)))
    workspace = data.downloaded([sample])
    run(*CORPUS, *FILTER, "--dir", workspace)  # This also compiles the kernels, if they are new.
    ours = {record["id"]: record["text"] for record in _records(data.kept(workspace))}
    seconds = peer(data, "datatrove", "filter_datatrove", sample, verdicts).output["cpu"]
    theirs = {record["id"]: record["text"] for record in _records([verdicts]) if "text" in record}

    size, both = sum(len(text.encode()) for text in texts), ours.keys() & theirs.keys()
    figure(f"datatrove, on a sample of {len(texts):,} documents and {size / 1e6:.1f} MB", seconds, "CPU s")
    figure("  kept by datatrove", len(theirs))
    figure("  the same verdict", 100 - 100 * len(ours.keys() ^ theirs.keys()) / len(texts), "%", least=99)
    if both:
        same = sum(ours[name] == theirs[name] for name in both)
        figure("  the same text, of those that both keep", 100 * same / len(both), "%", least=99)
    return size / seconds


def filter_peers(data: Data) -> None:
    """FineWeb's rules: whole processes with one worker, and datatrove's filters on a sample, scaled by bytes."""
    if not data.folder:
        print("  Few pages of documentation pass these rules: give web text with DATA=folder.")
    their_rate = _agreement(data)
    texts = _texts(data, TIMED_BYTES)
    shards, size = _write_shards(data, texts, TIMED_BYTES)
    plain, fuller = best(
        partial(_filter, data, shards), partial(_filter, data, shards, "--language", "en", "--mask-pii"), rounds=3
    )
    figure(f"corpus filter --rules fineweb, on {size / 1e6:.0f} MB", plain.cpu, "CPU s")
    figure("  datatrove's time, scaled to those bytes, against ours", size / their_rate / plain.cpu, "times", least=150)
    figure("  with --language en --mask-pii", fuller.cpu / plain.cpu, "times", most=1.5)
    figure("  peak memory", max(plain.mib, fuller.mib), "MiB", most=1024)

    shards, size = _write_shards(data, texts, 10 * TIMED_BYTES)
    large = _filter(data, shards)
    figure(f"the same on {size / 1e6:,.0f} MB, in shards ten times as large", large.cpu, "CPU s")
    figure("  peak memory", large.mib, "MiB", most=1024)
    figure("  against that on a tenth", large.mib / plain.mib, "times", most=1.2)


def new_limit(data: Data) -> None:
    """FineWeb's rules on 3 GB, and then one changed limit. Both go on to dedup, with one worker."""
    shards, size = _write_shards(data, _texts(data, TIMED_BYTES), 30 * TIMED_BYTES)
    here = ("--dir", workspace := data.downloaded(shards), "--workers", 1, "--json")
    first = run(*CORPUS, "filter", "--rules", "fineweb", *here)
    second = run(*CORPUS, "filter", "--set", "char_dup_ratio=0.1", *here)
    if second.output["shards_measured"] or second.output["kept"] == first.output["kept"]:
        raise SystemExit(f"the new limit read text, or changed nothing: {second.output}")
    figure(f"the first run, on {size / 1e6:,.0f} MB", first.cpu, "CPU s")
    figure("  peak memory, with dedup's", first.mib, "MiB", most=1024)
    figure("a changed limit", second.cpu, "CPU s")
    figure("  of the first run", second.cpu / first.cpu, "times", most=0.1)
    shutil.rmtree(workspace)
