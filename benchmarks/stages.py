"""The stages against their floors, with two workers, and on ten times the data."""

import os
import random
import shutil
import string
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import msgspec
import zstandard

from benchmarks import floors
from benchmarks.measure import CORPUS, OLD_TOKENIZERS, Data, Run, afresh, best, figure, module, run
from tests.servers.nginx import nginx


def _megabytes(workspace: Path) -> float:
    return run(*CORPUS, "status", "--dir", workspace, "--json").output["ledger"]["decompressed_bytes"] / 1e6


def _against_floor(
    stage: str, floor: Run, one: Run, two: Run, megabytes: float, target: float, speedup: float = 1.7
) -> None:
    figure("the floor", floor.cpu, "CPU s")
    figure(f"corpus {stage}, one worker", one.cpu, "CPU s")
    figure("  JSONL a CPU-second", megabytes / one.cpu, "MB")
    figure("  against the floor", one.cpu / floor.cpu, "times", most=target)
    figure("  peak memory", one.mib, "MiB", most=1024)
    figure("two workers against one, in wall time", one.wall / two.wall, "times", least=speedup)


def dedup(data: Data) -> None:
    """The floor decompresses and parses the same shards."""
    megabytes, workspace = _megabytes(data.prepared), data.downloaded()
    ours = [partial(afresh, "dedup", workspace, "--workers", workers) for workers in (1, 2)]
    floor, one, two = best(partial(module, "floors", "read", *data.shards), *ours)
    figure("JSONL, decompressed", megabytes, "MB")
    _against_floor("dedup", floor, one, two, megabytes, 2)
    cold = afresh("dedup", workspace, "--workers", 1, env={"CORPUS_CACHE": str(data.scratch())})
    figure("the first run on a machine, which compiles the kernels", cold.cpu, "CPU s")
    figure("with --exact", afresh("dedup", workspace, "--workers", 1, "--exact").cpu, "CPU s")


def tokenize(data: Data) -> None:
    """The floor reads and encodes the kept documents, and writes nothing."""
    workspace, flags = data.downloaded(), ("--tokenizer", data.tokenizer, "--workers")
    afresh("dedup", workspace)
    ours = [partial(afresh, "tokenize", workspace, *flags, workers) for workers in (1, 2)]
    floor, one, two = best(partial(module, "floors", "encode", data.tokenizer, *data.kept(workspace)), *ours)
    if floor.output["tokens"] != one.output["tokens"]:
        raise SystemExit(f"the bare loop and corpus disagree: {floor.output} and {one.output}")
    figure("tokens", one.output["tokens"])
    _against_floor("tokenize", floor, one, two, _megabytes(workspace), 1.15)


def beside_transformers(data: Data) -> None:
    """Tokenize with default flags on tokenizers 0.23, which transformers needs, against the same on 1.x."""
    ours = partial(afresh, "tokenize", data.downloaded(), "--tokenizer", data.tokenizer)
    new, old = best(ours, partial(ours, env=OLD_TOKENIZERS), rounds=3)
    if new.output["manifest_sha256"] != old.output["manifest_sha256"]:
        raise SystemExit("the two engines give different token shards")
    figure("tokenizers 1.x", new.cpu, "CPU s")
    figure("tokenizers 0.23, so with gigatoken", old.cpu, "CPU s")
    figure("  against 1.x", old.cpu / new.cpu, "times", most=1.5)


def enciphered(shard: Path, shift: int, path: Path) -> Path:
    """The shard with its letters rotated, so that it is as hard to dedup, and new."""
    low, high = string.ascii_lowercase.encode(), string.ascii_uppercase.encode()
    table = bytes.maketrans(low + high, low[shift:] + low[:shift] + high[shift:] + high[:shift])
    with zstandard.open(path, "wb") as file:
        for batch in floors.texts([str(shard)]):
            records = [{"text": text.encode().translate(table).decode()} for text in batch]
            file.write(msgspec.json.Encoder().encode_lines(records))
    return path


def _in_halves(bare: Callable[..., Run], files: list[Path]) -> Run:
    """What a second core gives on this machine: the slower of two processes that share nothing."""
    with ThreadPoolExecutor() as pool:
        halves = pool.map(lambda half: bare(*half), (files[: len(files) // 2], files[len(files) // 2 :]))
        return max(halves, key=lambda half: half.wall)


def scale(data: Data) -> None:
    """Ten times the data, the better of two rounds: enciphered copies for dedup, and plain copies for tokenize."""
    folder, (shifts, shards) = data.scratch(), zip(*product(range(10), data.shards))
    with ProcessPoolExecutor() as pool:
        paths = [folder / f"cipher{n}-{shard.name.removesuffix('.zst')}.zst" for n, shard in zip(shifts, shards)]
        ciphers = list(pool.map(enciphered, shards, shifts, paths))
    copies = [Path(shutil.copy(shard, folder / f"copy{n}-{shard.name}")) for n, shard in zip(shifts, shards)]
    for stage, files, flags, floor_arguments, target in (
        ("dedup", ciphers, (), ("read",), 1.8),
        ("tokenize", copies, ("--tokenizer", data.tokenizer), ("encode", data.tokenizer), 1.15),
    ):
        small, large = data.downloaded(files[: len(data.shards)]), data.downloaded(files)
        # Dedup's first run on a machine compiles its kernels.
        [base] = best(partial(afresh, stage, small, *flags, "--workers", 1), rounds=2 if stage == "dedup" else 1)
        bare = partial(module, "floors", *floor_arguments)
        ours = [partial(afresh, stage, large, *flags, "--workers", workers) for workers in (1, 2)]
        floor, one, two, halves = best(partial(bare, *files), *ours, partial(_in_halves, bare, files), rounds=2)
        _against_floor(stage, floor, one, two, _megabytes(large), target, speedup=1.8)
        figure("  the floor on two cores against one", floor.wall / halves.wall, "times")
        figure("against a tenth of the data, in wall time", one.wall / base.wall, "times", most=11)
        figure("  peak memory on that tenth", base.mib, "MiB")
        shutil.rmtree(large)


def long_documents(data: Data) -> None:
    """What explain and report need for two near-duplicates of 32 MB, over what they need for two of 32 kB."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 8))) for _ in range(50_000)]
    kinds = {
        "lines of words": [word + rng.choice("    \n") for word in words],
        "Chinese": list(map(chr, range(0x4E00, 0x9000))),
    }
    for kind, pieces in kinds.items():
        peaks = []
        for size in (32_000, 32_000_000):
            text = "".join(rng.choices(pieces, k=size * len(pieces) // len("".join(pieces).encode())))
            copy = f"A start. {text[: len(text) // 2]} A middle. {text[len(text) // 2 :]} An end."
            path = data.scratch() / "long.jsonl"
            path.write_bytes(msgspec.json.Encoder().encode_lines([{"text": text}, {"text": copy}]))
            afresh("dedup", workspace := data.downloaded([path]))
            peaks.append([run(*CORPUS, *line, "--dir", workspace).mib for line in (["explain", "0:2"], ["report"])])
        for command, short, long in zip(("explain", "report"), *peaks):
            figure(f"{command}, {kind}: peak memory", (long - short) * 2**20 / size, "times one", most=6)


def download(data: Data) -> None:
    """1 GB in 8 files from nginx on loopback. The floor is curl, sync and OpenSSL's sha256."""
    served, out = data.scratch(), data.scratch()
    for number in range(8):
        (served / f"part-{number}").write_bytes(os.urandom(125_000_000))

    def timed(*command: object) -> Run:
        shutil.rmtree(out)
        out.mkdir()
        os.sync()
        return run(*command)

    with nginx(served) as url:
        urls = [f"{url}/{path.name}" for path in sorted(served.iterdir())]
        script = 'cd "$0" && curl -sS --fail --remote-name-all "$@" && sync && openssl dgst -sha256 part-*'
        floor, ours = best(
            partial(timed, "sh", "-c", script, out, *urls),
            partial(timed, *CORPUS, "download", *urls, "--no-dedup", "--dir", out),
        )
    figure("the floor", floor.wall, "s")
    figure("corpus download --no-dedup", ours.wall, "s")
    figure("  a CPU-second", 1000 / ours.cpu, "MB")
    figure("  against the floor, in wall time", ours.wall / floor.wall, "times", most=1.5)
    figure("  peak memory", ours.mib, "MiB", most=300)
    shutil.rmtree(served)
    shutil.rmtree(out)
