"""Tokenizing conversations."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import zstandard

from benchmarks.measure import Data, afresh, best, figure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = 20_000
LENGTHS = (200, 800, 100, 600)  # Characters in each message.


def _contents(shards: list[Path]) -> Iterator[list[str]]:
    for shard in shards:
        with (zstandard.open if shard.suffix == ".zst" else open)(shard, "rt", encoding="utf-8") as lines:
            for text in (json.loads(line)["text"] for line in lines):
                for start in range(0, len(text) - sum(LENGTHS), sum(LENGTHS)):
                    yield [text[start + sum(LENGTHS[:i]) :][:length] for i, length in enumerate(LENGTHS)]


def write(folder: Path, shards: list[Path]) -> None:
    with open(folder / "chat.jsonl", "w") as chats, open(folder / "plain.jsonl", "w") as plain:
        for contents in islice(_contents(shards), CONVERSATIONS):
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
            print(json.dumps({"text": messages}), file=chats)
            print(json.dumps({"text": "\n\n".join(contents)}), file=plain)


def conversations(data: Data) -> None:
    """One worker on conversations of four messages with SmolLM2's template, against the same text as documents."""
    write(folder := data.scratch(), data.shards)
    workspaces = [data.downloaded([folder / name]) for name in ("chat.jsonl", "plain.jsonl")]
    flags = "--tokenizer", MODEL, "--workers", 1
    chat, plain = best(*(partial(afresh, "tokenize", workspace, *flags) for workspace in workspaces), rounds=3)
    figure("the same text as plain documents", plain.cpu, "CPU s")
    figure("corpus tokenize", chat.cpu, "CPU s")
    figure("  conversations", chat.output["documents"] / chat.cpu, "a CPU s")
    figure("  tokens", chat.output["tokens"] / chat.cpu, "a CPU s")
    figure("  peak memory", chat.mib, "MiB", most=1024)
