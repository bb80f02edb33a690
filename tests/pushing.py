"""What the tests of pushed workspaces share."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from corpus_cli import DownloadSettings, Filters, FilterSettings, Recipe, TokenizeSettings, Workspace, build
from tests.servers.hub import TOKEN
from tests.support import prose


def full_workspace(folder, seed=0):
    """Two subsets, a filter with a column `score`, duplicates, and a validation split."""
    subsets = []
    for number, name in enumerate(("web", "code")):
        paths = [folder / f"{name}-{part}.jsonl" for part in range(2)]
        for part, path in enumerate(paths):
            texts = prose(100 * seed + 10 * number + part, 40, (3, 60))
            path.write_text("".join(json.dumps({"text": t, "score": n % 5}) + "\n" for n, t in enumerate(texts * 2)))
        subsets.append(DownloadSettings(tuple(map(str, paths)), subset=name))
    tokens = TokenizeSettings("bytes", validation_fraction=0.2)
    filters = Filters(FilterSettings(where="score < 4"))
    build(Workspace(folder / "data"), Recipe(subsets=tuple(subsets), tokenize=tokens, filter=filters))
    return folder / "data"


def files_in(root):
    paths = (path for path in Path(root).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def flip(path, position, bit=0):
    """In place, so that a map of the file sees it."""
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))


@pytest.fixture
def writable_hub(hub, monkeypatch):
    """huggingface_hub read its settings when it was imported."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setattr(constants, name, True)
    return hub
