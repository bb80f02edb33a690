"""Find a model's files, on disk or on the Hub, and identify them by their content."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import fingerprint, sha256_of

CONFIG = "config.json"
FASTTEXT_SUFFIXES = (".bin", ".ftz")
# All that transformers reads for a classifier. Pickled weights and code are not among them, so they are never fetched.
_TRANSFORMERS_FILES = (
    *(CONFIG, "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spm.model", "spiece.model", "sentencepiece*.model"),
)
_HUB_NAME = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)(?:/(?P<file>[^@]+))?(?:@(?P<revision>.+))?")


@dataclass(frozen=True)
class ModelFiles:
    """A fastText file, or a folder for transformers. `sha256` alone identifies it."""

    source: str  # An absolute path, or a Hub name pinned to its commit.
    path: str
    sha256: str
    is_folder: bool

    def verified(self) -> str:
        """The path on this machine, whose content still has the hash. A node that lacks a Hub model fetches it."""
        path = Path(self.path) if os.path.exists(self.path) else Path(find_model(self.source).path)
        if _hash(path) != self.sha256:
            raise CorpusError("the model changed while corpus was running", "run the same command again", file=path)
        return str(path)


def require_extra(extra: str, module: str, purpose: str) -> None:
    """It imports nothing."""
    if not find_spec(module):
        raise CorpusError(f"{purpose} needs the extra `{extra}`", f'in your clone, run `pip install ".[{extra}]"`')


def _hash(path: Path) -> str:
    if not path.is_dir():
        return sha256_of(path) or ""
    return fingerprint({file.name: sha256_of(file) for name in _TRANSFORMERS_FILES for file in path.glob(name)})


def _fasttext_file(place: str, names: Sequence[str]) -> str:
    names = sorted(name for name in names if name.endswith(FASTTEXT_SUFFIXES))
    if len(names) != 1:
        problem = f"several fastText files ({some(names)})" if names else f"no {CONFIG} and no fastText file"
        raise CorpusError(f"{place} has {problem}", f"name one, as in {place}/{names[0] if names else 'model.bin'}")
    return names[0]


def _is_for_transformers(folder: Path) -> bool:
    """A fastText model's repository may have a config too, by which the Hub counts downloads."""
    return (folder / CONFIG).is_file() and b'"model_type"' in (folder / CONFIG).read_bytes()


def _from_hub(repo: str, file: str | None, revision: str | None) -> tuple[str, Path]:
    from huggingface_hub import snapshot_download

    from corpus_cli.core.net.models import file_names, hub_client

    def download(*names: str) -> Path:
        with hub_client(f"{repo}@{revision}" if revision else repo, "model") as model:
            return Path(snapshot_download(**model, allow_patterns=list(names)))

    # A listing would fail offline. The client warns if nothing matches, and every repository has .gitattributes.
    folder = download(file) if file else download(CONFIG, "model.bin", ".gitattributes")
    revision = folder.name
    if not file and _is_for_transformers(folder):
        return f"{repo}@{revision}", download(*_TRANSFORMERS_FILES)
    if not file:
        has_usual_name = (folder / "model.bin").exists()
        file = "model.bin" if has_usual_name else _fasttext_file(repo, file_names(f"{repo}@{revision}"))
        download(file)
    if not (folder / file).is_file():
        raise CorpusError(f"the model {repo} has no file {file}", "check the name on its Hub page")
    return f"{repo}/{file}@{revision}", folder / file


def find_model(name: str) -> ModelFiles:
    """Resolve a file, a folder, or a Hub name: OWNER/MODEL, with an optional /FILE and @REVISION."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and path.exists():
        if path.name in (CONFIG, "model.safetensors"):
            path = path.parent
        if path.is_dir() and not _is_for_transformers(path):
            path /= _fasttext_file(str(path), os.listdir(path))
        source = str(path)
    elif (hub := _HUB_NAME.fullmatch(name)) and not hub["repo"].endswith(FASTTEXT_SUFFIXES):
        source, path = _from_hub(hub["repo"], hub["file"], hub["revision"])
    else:
        raise CorpusError(f"there is no model at {name!r}", "give a file, a folder, or a name on the Hub")
    return ModelFiles(source, str(path), _hash(path), path.is_dir())
