"""Side by side with the peers, each in its own environment, on the same data in the same run."""

import json
import sys
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import zstandard

from benchmarks import streaming
from benchmarks.measure import OLD_TOKENIZERS, ROOT, Data, Run, afresh, best, figure, module, run
from benchmarks.peers.environments import python_of
from benchmarks.quality import Judge


def peer(data: Data, environment: str | None, script: str, *arguments: object) -> Run:
    python = python_of(environment) if environment else sys.executable
    done = run(python, ROOT / "benchmarks/peers" / f"{script}.py", "--work", data.scratch(), *arguments)
    versions = ", ".join(f"{name} {version}" for name, version in done.output["versions"].items())
    print(f"  {versions}: {done.output['settings']}", flush=True)
    return done


def _kept_ids(data: Data, workspace: Path) -> set[str]:
    ids = set()
    for path in data.kept(workspace):
        with zstandard.open(path, "rt", encoding="utf-8", newline="\n") as lines:
            ids |= {str(json.loads(line)["id"]) for line in lines}
    return ids


def _quality(score: dict[str, float], wrongly: float | None = None, missed: float | None = None) -> None:
    figure("  removed", score["removed"])
    figure("  wrongly removed", score["wrongly_removed_pct"], "%", most=wrongly)
    figure("  missed", score["missed_pct"], "%", most=missed)


def dedup_peers(data: Data) -> None:
    """The first four shards: whole processes with one worker, and quality by exact Jaccard similarity."""
    shards = data.shards[:4]
    judge, workspace, kept = Judge(shards), data.downloaded(shards), data.scratch() / "kept"
    [ours] = best(partial(afresh, "dedup", workspace, "--workers", 1), rounds=3)
    figure("corpus dedup", ours.cpu, "CPU s")
    _quality(judge.score(_kept_ids(data, workspace)), 0.5, 0.2)
    figure("corpus dedup --exact", afresh("dedup", workspace, "--workers", 1, "--exact").cpu, "CPU s")
    _quality(judge.score(_kept_ids(data, workspace)), 0, 0.2)
    for name, flags in (("rensa", ()), ("datasketch", ()), ("datatrove", ("--split-words",)), ("datatrove", ())):
        theirs = peer(data, name, f"dedup_{name}", *flags, "--kept", kept, *shards)
        figure(" ".join((name, *flags)), theirs.cpu, "CPU s")
        figure("  against ours", theirs.cpu / ours.cpu, "times", least=150 if (name, flags) == ("datatrove", ()) else 1)
        _quality(judge.score(set(kept.read_text().splitlines())))


def widths(data: Data) -> None:
    """Each shingle width, scored by exact Jaccard similarity at that width."""
    workspace = data.downloaded()
    for width in (3, 5, 9):
        judge = Judge(data.shards, width)
        for flags, wrongly in (((), 0.5), (("--exact",), 0)):
            afresh("dedup", workspace, "--shingle-width", width, *flags)
            print(f"  --shingle-width {width}", *flags)
            _quality(judge.score(_kept_ids(data, workspace)), wrongly, 0.2)


def tokenize_peers(data: Data) -> None:
    """Every document of the first two shards, with one worker. datatrove cannot use tokenizers 1.0."""
    shards = data.shards[:2]
    ours = partial(afresh, "tokenize", data.downloaded(shards), "--tokenizer", data.tokenizer, "--workers", 1)
    new, bare = best(ours, partial(module, "floors", "encode", data.tokenizer, *shards), rounds=3)
    results = {
        "corpus tokenize, tokenizers 1.0": new,
        "a bare loop, tokenizers 1.0": bare,
        "corpus tokenize, gigatoken beside tokenizers 0.23": ours(env=OLD_TOKENIZERS),
        "corpus tokenize --engine tokenizers, 0.23": ours("--engine", "tokenizers", env=OLD_TOKENIZERS),
        "datatrove": peer(data, "datatrove", "tokenize_datatrove", "--tokenizer", data.tokenizer, *shards),
    }
    for name, result in results.items():
        figure(f"{name}: {result.output['tokens']:,} tokens", result.cpu, "CPU s")


def loader_peers(data: Data) -> None:
    """Shuffled batches of 32 x 2048 from the same ids."""
    from benchmarks import loaders
    from loader import TokenLoader

    ids = data.scratch() / "ids.bin"
    np.concatenate(loaders.token_arrays(data.prepared)).tofile(ids)
    ours = loaders.rates(loaders.epochs(data.prepared), iter(TokenLoader(data.prepared, loaders.LENGTH, loaders.ROWS)))
    figure("make_dataloader", ours[0], "M tokens/s")
    figure("TokenLoader", ours[1], "M tokens/s")
    for environment, name in ((None, "memmap"), ("litdata", "litdata"), ("zephon-tuned", "zephon_ids")):
        rate = peer(data, environment, f"load_{name}", "--ids", ids, "--seconds", 8).output["tokens_per_second"] / 1e6
        figure(name, rate, "M tokens/s")
        figure("  our slower loader against it", min(ours) / rate, "times", least=1)


def _rate(name: str, found: dict[str, float]) -> dict[str, float]:
    figure(name, found["tokens_per_second"] / 1e6, "M tokens/s")
    figure("  first batch", found["first_batch_seconds"], "s")
    return found


def streaming_peers(data: Data) -> None:
    """From raw JSONL to batches of 8 x 2048. We fetch it from a loopback Hub; the peers read local files.

    Our rate is of one whole pass, with the wait for the first batch. A peer's is of the 20 s after its first batch.
    """
    arguments = "--seconds", 20, "--tokenizer", data.tokenizer, *data.shards
    with streaming.served(data) as hub:
        stream = partial(streaming.one_pass, data, hub)
        contenders = {
            "TokenLoader, tokenizers 1.0": partial(stream, "jsonl"),
            "the same on three copies, which lasts as long as a peer's run": partial(stream, "thrice"),
            "datasets": lambda: peer(data, "datasets", "load_datasets", *arguments).output,
        }
        turns = zip(*([contender() for contender in contenders.values()] for _ in range(3)))
        new, longer, unshuffled = map(_rate, contenders, map(partial(max, key=itemgetter("tokens_per_second")), turns))
        for name, ours in (("one copy", new), ("three copies", longer)):
            ratio = ours["tokens_per_second"] / unshuffled["tokens_per_second"]
            figure(f"  ours on {name} against it", ratio, "times", least=1)
        old = _rate("TokenLoader, tokenizers 0.23", stream("jsonl", engine="tokenizers", env=OLD_TOKENIZERS))
        _rate("TokenLoader, gigatoken beside tokenizers 0.23", stream("jsonl", env=OLD_TOKENIZERS))
    zephon = _rate("Zephon", peer(data, "zephon", "load_zephon", *arguments).output)
    rate, first = zephon["tokens_per_second"], zephon["first_batch_seconds"]
    figure("  ours on tokenizers 1.0 against it", new["tokens_per_second"] / rate, "times", least=10)
    figure("  ours on tokenizers 0.23 against it", old["tokens_per_second"] / rate, "times", least=1)
    figure("  our first batch against its", new["first_batch_seconds"] / first, "times", most=1)
    tuned = peer(data, "zephon-tuned", "load_zephon", *arguments).output
    _rate("Zephon with a step of its own on tokenizers 1.0", tuned)
