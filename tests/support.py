"""Ways to make small corpora and to run the product on them."""

import json
import random
import subprocess
import sys
from pathlib import Path

import h5py

from corpus_cli.core.settings import DownloadSettings, TokenizeSettings
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.build import Recipe, build

CORPUS = [sys.executable, "-m", "corpus_cli"]


def prose(seed, documents, words=(20, 200)):
    """Distinct documents of made-up words."""
    rng = random.Random(seed)
    lexicon = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(3000)]
    return [" ".join(rng.choices(lexicon, k=rng.randint(*words))) + "." for _ in range(documents)]


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def write_shards(folder, shards):
    """One JSONL file for each list of texts."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part-{index:03}.jsonl" for index in range(len(shards))]
    for path, texts in zip(paths, shards):
        path.write_bytes(jsonl(texts))
    return paths


def corpus(*arguments, status=0, **options):
    """Run the command in a process of its own. It must end with `status`, and print no traceback."""
    done = subprocess.run([*CORPUS, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def summary(*arguments, **options):
    return json.loads(corpus(*arguments, "--json", **options).stdout)


def prepare(folder, shards, dedup=False, tokenizer="bytes", **settings):
    """A tokenized workspace, built in this process."""
    sources = tuple(map(str, write_shards(folder / "source", shards)))
    recipe = Recipe(DownloadSettings(sources, dedup=dedup), tokenize=TokenizeSettings(tokenizer, **settings))
    build(Workspace(folder / "data"), recipe)
    return folder / "data"


def stored_documents(root, split="train"):
    """Each document's ids, read with json and h5py alone."""
    documents = []
    for shard in json.loads(Path(root, "manifests/tokenize.json").read_text())["shards"]:
        with h5py.File(Path(root, shard[split]["path"])) as file:
            ids, offsets = file["tokens"][:].tolist(), file["offsets"][:].tolist()
        documents += [ids[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)]
    return documents
