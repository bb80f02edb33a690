"""Which of a Hub data set's uploaded files make up a config and a split."""

import posixpath
import re
from collections.abc import Callable
from typing import Any

from fsspec.utils import glob_translate

from corpus_cli.core.errors import CorpusError, some, suggestion
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.text.detect import is_bystander

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_PACKED = r"(\.(gz|zst|zstd|xz|bz2))"
_READABLE = re.compile(rf".*(\.(jsonl?|ndjson|parquet|txt|wet|tar|tgz)|{_PACKED})", re.IGNORECASE)
_UNREADABLE = re.compile(rf".*\.(csv|tsv|arrow|zip|xml){_PACKED}?", re.IGNORECASE)


class NotUploaded(CorpusError):
    """The uploaded files do not give this split in a form that corpus reads. The Parquet conversion may."""


def glob_matcher(pattern: str) -> Callable[[str], object]:
    """`*` stays within a folder; `**` crosses any number."""
    return re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"(?<=[^/])\*\*", "*", pattern)))).match


def choose_config(card: dict[str, Any], name: str | None) -> dict[str, Any]:
    listed = [config for config in card.get("configs") or [] if isinstance(config, dict)]
    configs = {str(config.get("config_name", "default")): config for config in listed} or {"default": {}}
    if name is None:
        marked = [key for key, config in configs.items() if config.get("default") or len(configs) == 1]
        name = marked[0] if marked else "default"
        if name not in configs:
            raise CorpusError(f"it has several configs ({some(configs, 20)}); name one, as hf://ORG/NAME/CONFIG/SPLIT")
    if name not in configs:
        raise (CorpusError if listed else NotUploaded)(f"there is no config {name!r}; {suggestion(name, configs)}")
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


def _is_data(path: str) -> bool:
    return not is_bystander(path) and bool(_READABLE.fullmatch(path) or _UNREADABLE.fullmatch(path))


def infer_split(paths: list[str], folder: str, split: str) -> list[str]:
    """The Hub's rules, of which the first that matches any file wins."""
    inner = {path: path[len(folder) :].lstrip("/") for path in paths if _is_data(path)}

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
        if found := {name for names in named.values() for name in names}:
            if split not in found:
                raise CorpusError(f"there is no split {split!r}; {suggestion(split, found)}")
            return [path for path, names in named.items() if split in names]
    return []


def readable(files: dict[str, SourceFile]) -> list[SourceFile]:
    data = [path for path in files if _is_data(path)]
    if other := [path for path in data if _UNREADABLE.fullmatch(path)]:
        raise NotUploaded(f"corpus does not read the format of its uploaded files ({some(other, 2)})")
    if not data:
        raise NotUploaded("it has no uploaded files for that split that corpus reads")
    return [files[path] for path in data]
