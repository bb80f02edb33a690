"""Conversations, and chat templates in the styles of well-known models."""

import json
import random

from corpus_cli import DownloadSettings, ReadSettings, Workspace, download
from tests.support import prose


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def conversations(seed, count, oddities=()):
    """Of 1 to 3 exchanges. Some have a system message or end with a question, and some contents have an oddity."""
    rng, texts = random.Random(seed), iter(prose(seed, 8 * count, (3, 25)))

    def content():
        text, oddity = next(texts), rng.choice(oddities) if oddities and rng.random() < 0.5 else ""
        at = rng.choice([0, len(text), rng.randrange(len(text))])
        return text[:at] + oddity + text[at:]

    return [
        [{"role": "system", "content": content()}] * (rng.random() < 0.3)
        + turns(*(content() for _ in range(rng.choice([2, 2, 3, 4, 6]))))
        for _ in range(count)
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def downloaded(folder, *paths, field="messages", dedup=False, **read):
    workspace = Workspace(folder / "data")
    download(workspace, DownloadSettings(tuple(map(str, paths)), ReadSettings(field, **read), dedup=dedup))
    return workspace


def of_messages(folder, chats, **options):
    return downloaded(folder, write_records(folder / "chat.jsonl", [{"messages": chat} for chat in chats]), **options)
