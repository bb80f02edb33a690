"""What `dedup --passages` adds to dedup, and whether it cuts exactly the lines that a plain set would."""

from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

import regex

from benchmarks import floors
from benchmarks.measure import CORPUS, Data, Run, afresh, best, figure, module, run

_LETTER = r"[\p{L}\p{N}\p{M}]"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_WORD = regex.compile(rf"(?V1)[{_LETTER}&&{_UNSPACED}]|[{_LETTER}--{_UNSPACED}]+")
_PLAIN_WORD = regex.compile(r"[A-Za-z0-9]+")  # The same in ASCII, and much faster.


def _texts(files: list[Path]) -> Iterator[str]:
    return (text for batch in floors.texts(list(map(str, files))) for text in batch)


def _by_a_set(texts: Iterator[str]) -> Iterator[str]:
    held: set[str] = set()
    for text in texts:
        lines = text.split("\n")
        keys = [line.strip(" \t\r") for line in lines]
        rest = "\n".join(line for line, key in zip(lines, keys) if key not in held)
        if 5 * len(rest.encode()) >= len(text.encode()) and rest.strip(" \t\r\n"):
            held.update(key for key in keys if len((_PLAIN_WORD if key.isascii() else _WORD).findall(key)) >= 13)
            yield rest


def passages(data: Data) -> None:
    """The floor decompresses and parses the same shards. The set is given the documents that plain dedup keeps."""
    workspace = data.downloaded()
    afresh("dedup", workspace, "--passages")  # It compiles the kernels, if they are new.
    dedup = partial(afresh, "dedup", workspace, "--workers", 1)

    def later() -> Run:
        return run(*CORPUS, "dedup", "--passages", "--workers", 1, "--dir", workspace, "--json")

    read = partial(module, "floors", "read", *data.shards)
    floor, fresh, plain, added = best(read, partial(dedup, "--passages"), dedup, later, rounds=3)
    figure("the floor", floor.cpu, "CPU s")
    figure("corpus dedup, one worker", plain.cpu, "CPU s")
    figure("corpus dedup --passages, one worker", fresh.cpu, "CPU s")
    figure("  what --passages adds, against the floor", (fresh.cpu - plain.cpu) / floor.cpu, "times", most=1.5)
    figure("  peak memory", fresh.mib, "MiB", most=1024)
    figure("the whole command, where dedup has already run without it", added.cpu, "CPU s")
    figure("lines cut from kept documents", fresh.output["cut_lines"])
    figure("documents removed for losing over 80%", fresh.output["repeated_passages"])
    cut = data.kept(workspace)
    run(*CORPUS, "dedup", "--no-passages", "--dir", workspace)
    pairs = zip_longest(_by_a_set(_texts(data.kept(workspace))), _texts(cut))
    figure("documents that differ from a plain set's", sum(theirs != ours for theirs, ours in pairs), most=0)
