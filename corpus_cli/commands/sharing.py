"""The commands that carry a workspace's tokens to another place, and back."""

from typing import Annotated

from typer import Argument, Option

from corpus_cli.commands import display
from corpus_cli.commands.flags import DATA, TIMEOUT, Dir, Json, LockFile, Patience, Timeout, Workers
from corpus_cli.core.net.urls import public
from corpus_cli.core.settings import Network, format_size
from corpus_cli.core.workspace import Workspace

_PLACES = "s3://BUCKET/PATH, gs://BUCKET/PATH, hf://datasets/ORG/NAME or file:///PATH"


def push(
    url: Annotated[str, Argument(help=f"{_PLACES}.")],
    patience: Patience = None,
    timeout: Timeout = TIMEOUT,
    lock: LockFile = None,
    dir: Dir = DATA,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Put the manifests and token shards on a store, on the Hub or in a folder. No text goes with them."""
    from corpus_cli.executors import Threads
    from corpus_cli.stages.push import push

    network = Network(timeout=timeout, patience=patience)
    with display.progress() as progress:
        done = push(Workspace(dir, lock), url, Threads(workers), progress, network)
    summary = {"url": public(url), "files": done.files, "files_sent": done.files_sent, "bytes_sent": done.bytes_sent}
    text = f"Pushed {done.manifest.sha256[:16]} to {public(url)}: sent {done.files_sent:,} of its {done.files:,} files"
    text += f" ({format_size(done.bytes_sent)})."
    display.result(as_json, summary | {"manifest_sha256": done.manifest.sha256}, text)


def pull(
    url: Annotated[str, Argument(help=f"{_PLACES}, or https://HOST/PATH.")],
    replace: Annotated[bool, Option("--replace", help="Take the place of another pulled data set in --dir.")] = False,
    patience: Patience = None,
    timeout: Timeout = TIMEOUT,
    lock: LockFile = None,
    dir: Dir = DATA,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Fetch a pushed workspace into --dir, and check every byte."""
    from corpus_cli.executors import Threads
    from corpus_cli.stages.pull import pull

    network = Network(timeout=timeout, patience=patience)
    with display.progress() as progress:
        done = pull(Workspace(dir, lock), url, Threads(workers), progress, network, replace=replace)
    summary = {"url": public(url), "files": done.files, "files_fetched": done.files_fetched}
    summary |= {"bytes_fetched": done.bytes_fetched, "tokens": done.manifest.tokens}
    text = f"Pulled {done.manifest.sha256[:16]}, {done.manifest.tokens:,} tokens, into {dir}: fetched "
    text += f"{done.files_fetched:,} of its {done.files:,} files ({format_size(done.bytes_fetched)})."
    display.result(as_json, summary | {"manifest_sha256": done.manifest.sha256}, text)
