"""Which of a Hub data set's uploaded files make up a config and a split, by the rules of `datasets`."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Container
from typing import Any

from fsspec.utils import glob_translate

from corpus_cli.core.errors import CorpusError, some, suggestion
from corpus_cli.core.folders.rules import normal_glob
from corpus_cli.core.text.detect import is_bystander

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
# Each extension's family, in the order in which `datasets` settles a draw. "" is a compressed file that does not say.
_FAMILIES = {"parquet": "parquet", "arrow": "arrow", "jsonl": "json", "json": "json", "csv": "csv", "zip": "zip"}
_FAMILIES |= {"xml": "xml", "wet": "wet", "txt": "text", "tsv": "csv", "tgz": "tar", "tar": "tar", "ndjson": "json"}
_FAMILIES |= {"hdf5": "hdf5", "h5": "hdf5", "": ""}
_UNREADABLE = ("xml", "hdf5")
_PACKED = re.compile(r"\.(gz|zst|zstd|xz|bz2)$", re.IGNORECASE)
_METADATA = ("config.json", "dummy_data.zip")  # Besides what is left out of any folder.
_CAPTIONS = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # Data only where there is no other.


class NotUploaded(CorpusError):
    """The uploaded files do not give this split in a form that corpus reads. The Parquet conversion may."""


def glob_matcher(pattern: str) -> Callable[[str], object]:
    """`*` stays within a folder; `**` crosses any number."""
    return re.compile(glob_translate(normal_glob(pattern))).match


def choose_config(card: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Where the card lists no configs, a name is taken for a folder."""
    listed = [config for config in card.get("configs") or [] if isinstance(config, dict)]
    configs = {str(config.get("config_name", "default")): config for config in listed} or {"default": {}}
    if name is None:
        marked = [key for key, config in configs.items() if config.get("default") or len(configs) == 1]
        name = marked[0] if marked else "default"
        if name not in configs:
            raise CorpusError(f"it has several configs ({some(configs, 20)}); name one, as hf://ORG/NAME/CONFIG/SPLIT")
    if name not in configs:
        if listed:
            raise CorpusError(f"there is no config {name!r}", suggestion(name, configs))
        return {"config_name": name, "data_dir": name, "is_folder": True}
    return {**configs[name], "config_name": name}


def data_dir(config: dict[str, Any]) -> str:
    return posixpath.normpath(f"/{config.get('data_dir') or ''}").strip("/")


def patterns_of(config: dict[str, Any], split: str) -> list[str]:
    """The globs that the card gives for the split; none if the card leaves the split to the files' names."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    by_split: dict[str, list[str]] = {}
    for entry in listed(config.get("data_files") or []):
        if isinstance(entry, dict) and not {"split", "path"} <= entry.keys():
            raise CorpusError("its card's data_files are malformed; name the files, as hf://datasets/ORG/NAME/PATH")
        name, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        by_split.setdefault(str(name), []).extend(listed(paths))
    if by_split and split not in by_split:
        raise CorpusError(f"there is no split {split!r}; {suggestion(split, by_split)}")
    return [posixpath.normpath(f"/{data_dir(config)}/{path}").lstrip("/") for path in by_split.get(split, [])]


def _extension(path: str) -> str | None:
    """That of the file's format, or None if it is in none."""
    name, packings = _PACKED.subn("", posixpath.basename(path).lower())
    extension = posixpath.splitext(name)[1][1:]
    return extension if extension and extension in _FAMILIES else "" if packings else None


def is_metadata(path: str, paths: Container[str]) -> bool:
    """Whether the file is about the data set. `paths` are the files around it."""
    folder, name = posixpath.split(path)
    is_state = name == "state.json" and posixpath.join(folder, "dataset_info.json") in paths  # Of save_to_disk.
    return name in _METADATA or is_state or any(part.startswith("__") for part in folder.split("/"))


def data_files(paths: Collection[str]) -> list[str]:
    return [
        path
        for path in paths
        if _extension(path) is not None and not is_bystander(path) and not is_metadata(path, paths)
    ]


def may_be_for_a_script(paths: Collection[str]) -> bool:
    """Whether the files may be what a loading script works from, such as lists of URLs, and not records themselves."""
    data = data_files(paths)
    return not data or any(
        _extension(path) not in ("parquet", "arrow", "jsonl", "ndjson") and not path.endswith((".json.gz", ".json.zst"))
        for path in data
    )


def infer_split(paths: Collection[str], folder: str, split: str) -> list[str]:
    """The Hub's rules, of which the first that matches any data file wins."""
    inner = {path: path[len(folder) :].lstrip("/") for path in sorted(paths)}
    data = data_files(paths)

    def numbered(path: str) -> list[str]:
        return re.findall(r"^data/([^/]+)-\d{5}-of-\d{5}[^/]*$", path)

    def by_keyword(text: str) -> list[str]:
        edge = r"[-._ 0-9/]"
        return [name for name, words in _KEYWORDS.items() if re.search(f"{edge}({words}){edge}", f"/{text}/")]

    rules: list[Callable[[str], list[str]]] = [
        numbered,
        lambda path: by_keyword(posixpath.dirname(path)),
        lambda path: by_keyword(posixpath.basename(path)),
        lambda path: ["train"],
    ]
    for rule in rules:
        named = {path: rule(rest) for path, rest in inner.items()}
        if found := {name for path in data for name in named[path]}:
            if split not in found:
                raise CorpusError(f"there is no split {split!r}; {suggestion(split, found)}")
            return [path for path, names in named.items() if split in names]
    return []


def commonest(paths: Collection[str]) -> list[str]:
    """The files in the commonest format, so that a copy in another one, or notes beside the data, are left out."""
    data = data_files(paths)
    votes = Counter(_extension(path) for path in data if posixpath.basename(path) not in _CAPTIONS)
    votes = votes or Counter(map(_extension, data))
    family = _FAMILIES[max(_FAMILIES, key=votes.__getitem__)]
    taken = {family, "zip", ""} if family in ("json", "text") else {family, "zip"}  # Those two may hold the same.
    chosen = [path for path in data if _FAMILIES[str(_extension(path))] in taken]
    if family in _UNREADABLE:
        raise NotUploaded(f"corpus does not read the format of its uploaded files ({some(chosen, 2)})")
    return chosen
