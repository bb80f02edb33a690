"""Folders and archives of given files, and what corpus makes of them."""

import csv
import io
import tarfile
import zipfile

from corpus_cli.core.settings import DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.shards import current_shards
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.build import Recipe, build

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def encoded(content):
    return content.encode() if isinstance(content, str) else content


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(content))
    return folder


def notes(count, suffix="md"):
    return {f"notes/{number:04}.{suffix}": f"Note {number} says {number**3}.\n" for number in range(count)}


def tar_of(files, mode="w"):
    """A member may be a TarInfo, such as a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name) if isinstance(name, str) else name
            member.size = len(encoded(content))
            archive.addfile(member, io.BytesIO(encoded(content)))
    return buffer.getvalue()


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def built(root, *sources, **read):
    workspace = Workspace(root)
    download = DownloadSettings(tuple(map(str, sources)), ReadSettings(**read), dedup=False)
    build(workspace, Recipe(download, tokenize=TokenizeSettings("bytes")))
    return workspace


def documents(workspace):
    """The path and the text of each."""
    batches = (batch for shard in current_shards(workspace.chain()) for batch in shard.documents(whole=True))
    return [(fields.get("path"), text) for batch in batches for fields, text in zip(batch.fields, batch.texts)]


def left_out(workspace):
    with (workspace.manifests / "left-out.csv").open(newline="") as table:
        return {row["path"]: row["reason"] for row in csv.DictReader(table)}
