"""Find a tokenizer, and the ids that part its documents."""

import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec

from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.files import sha256_of, write_bytes
from corpus_cli.core.manifest import Vocabulary

BYTES = "bytes"
_BYTE_SPECIALS = {"<eos>": 256, "<bos>": 257}
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


def copy_path(folder: Path, vocabulary: Vocabulary) -> Path:
    return folder / f"tokenizer-{vocabulary.sha256[:12]}.json"


def has_copy(folder: Path, vocabulary: Vocabulary) -> bool:
    return vocabulary.sha256 == BYTES or sha256_of(copy_path(folder, vocabulary)) == vocabulary.sha256


def absolute(name: str, folder: Path = Path()) -> str:
    """The tokenizer's name in a form that means the same from any working directory."""
    path = folder / os.path.expanduser(name)
    return os.path.abspath(path) if name != BYTES and path.exists() else name


def _from_hub(name: str) -> tuple[str, Path]:
    """The name pinned to a commit, and its tokenizer.json with the configs beside it."""
    from huggingface_hub import errors, snapshot_download, utils

    repo, _, revision = name.partition("@")
    were_off = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        wanted = ["tokenizer.json", *_CONFIGS]
        folder = Path(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
    except Exception as error:  # The client's errors differ between its versions and its HTTP libraries.
        reasons = {
            errors.GatedRepoError: "it is gated; accept its terms on its Hub page, then set HF_TOKEN",
            errors.LocalEntryNotFoundError: "the Hub cannot be reached, or has no such model; check the name",
            errors.RevisionNotFoundError: "it has no such revision",
        }
        reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), None)
        reason = reason or "it is no file, folder or model on the Hub; check the name, or set HF_TOKEN if it is private"
        raise CorpusError(f"cannot get the tokenizer {name}: {reason}") from None
    finally:
        if not were_off:
            utils.enable_progress_bars()
    if not (folder / "tokenizer.json").exists():
        raise CorpusError(f"{name} has no tokenizer.json; save one with transformers' save_pretrained")
    return f"{repo}@{folder.name}", folder / "tokenizer.json"


def _read_json(path: Path) -> dict[str, Any]:
    import json  # Model configs hold Infinity, which msgspec refuses.

    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise CorpusError(f"{path} is not valid JSON ({error}); get a sound copy") from None
    return value if isinstance(value, dict) else {}


class _Model(msgspec.Struct):
    vocab: Any


class _Spec(msgspec.Struct):
    """A tokenizer.json less its merges, which are most of it."""

    model: _Model
    added_tokens: Any = None


def _ids(path: Path, data: bytes) -> dict[str, int]:
    try:
        spec = msgspec.json.decode(data, type=_Spec)
        vocabulary = spec.model.vocab
        ids = vocabulary if isinstance(vocabulary, dict) else {piece: i for i, (piece, _) in enumerate(vocabulary)}
        return ids | {token["content"]: token["id"] for token in spec.added_tokens or []}
    except (msgspec.DecodeError, ValueError, KeyError, TypeError):
        raise CorpusError(f"{path} is not a tokenizer.json; save one with transformers' save_pretrained") from None


def _configured_eos(name: str, folder: Path, ids: dict[str, int]) -> str:
    found: dict[str, str] = {}
    for path in (folder / config for config in _CONFIGS if (folder / config).is_file()):
        config = _read_json(path)
        if token := config.get("eos_token"):
            found.setdefault(token["content"] if isinstance(token, dict) else token, path.name)
        numbers = config.get("eos_token_id")
        for number in numbers if isinstance(numbers, list) else [] if numbers is None else [numbers]:
            found.setdefault(next((token for token, i in ids.items() if i == number), f"id {number}"), path.name)
    if len(found) != 1:
        named = " and ".join(f"{token!r} in {config}" for token, config in found.items())
        trouble = f"disagree on the EOS token: {named}" if found else "name no EOS token"
        raise CorpusError(
            f"the configs of {name} {trouble}", ("give the token that ends a document with ", Flag("eos_token"))
        )
    return next(iter(found))


def find_vocabulary(name: str, eos_token: str | None, bos_token: str | None, folder: Path) -> Vocabulary:
    """Resolve a Hub name, a tokenizer.json, a folder or "bytes", and keep a copy of the tokenizer in `folder`."""
    name, data = absolute(name), None
    if name == BYTES:
        ids, eos_token = _BYTE_SPECIALS, eos_token or "<eos>"
    else:
        if os.path.isabs(name) or name.endswith(".json") or name.startswith("."):
            path = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
            if not path.is_file():
                raise CorpusError(f"there is no tokenizer at {path}", ("check ", Flag("tokenizer")))
        else:
            name, path = _from_hub(name)
        data = path.read_bytes()
        ids = _ids(path, data)
        eos_token = eos_token or _configured_eos(name, path.parent, ids)
    for flag, token in ((Flag("eos_token"), eos_token), (Flag("bos_token"), bos_token)):
        if token and token not in ids:
            raise CorpusError(f"{token!r} is not a token of {name}", ("give ", flag, " as its vocabulary spells it"))
    sha256 = BYTES if data is None else hashlib.sha256(data).hexdigest()
    bos_id = ids[bos_token] if bos_token else None
    vocabulary = Vocabulary(name, sha256, max(ids.values()) + 1, eos_token, ids[eos_token], bos_token or None, bos_id)
    if data is not None and not has_copy(folder, vocabulary):
        write_bytes(copy_path(folder, vocabulary), data)
    return vocabulary
