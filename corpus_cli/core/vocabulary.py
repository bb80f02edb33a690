"""Find a tokenizer, and the ids that part its documents."""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from corpus_cli.core.added_tokens import Configs, with_added_tokens
from corpus_cli.core.conventions import Conventions, conventions_of, departures
from corpus_cli.core.errors import CorpusError, Flag
from corpus_cli.core.files import fingerprint, sha256_of, write_bytes
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.receipts import read_receipt, write_receipt

BYTES = "bytes"
TOKENIZER = "tokenizer.json"
BYTE_SPECIALS = {"<eos>": 256, "<bos>": 257}
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_LEGACY_TOKENS = "added_tokens.json"
_OTHER_FORMS = {
    "tokenizer.model": "a SentencePiece or tiktoken model",
    "spiece.model": "a SentencePiece model",
    "sentencepiece.bpe.model": "a SentencePiece model",
    "vocab.json": "a BPE vocabulary",
    "merges.txt": "its merges",
    "vocab.txt": "a WordPiece vocabulary",
}


def copy_path(folder: Path, vocabulary: Vocabulary) -> Path:
    return folder / f"tokenizer-{vocabulary.sha256[:12]}.json"


def has_copy(folder: Path, vocabulary: Vocabulary) -> bool:
    return vocabulary.sha256 == BYTES or sha256_of(copy_path(folder, vocabulary)) == vocabulary.sha256


def _conventions_path(folder: Path, vocabulary: Vocabulary) -> Path:
    return folder / ".conventions" / f"{fingerprint(vocabulary.source, vocabulary.identity)[:32]}.json"


def absolute(name: str, folder: Path = Path()) -> str:
    """The tokenizer's name in a form that means the same from any working directory."""
    path = folder / os.path.expanduser(name)
    return os.path.abspath(path) if name != BYTES and path.exists() else name


def _not_converted(place: str, names: Collection[str]) -> CorpusError:
    """For a folder or a model on the Hub that has files of these names, and no tokenizer.json."""
    if not (forms := [f"{name} ({form})" for name, form in _OTHER_FORMS.items() if name in names]):
        return CorpusError(f"there is no tokenizer at {place}/{TOKENIZER}", ("check ", Flag("tokenizer")))
    repo = place if os.path.isabs(place) else place.partition("@")[0]
    return CorpusError(
        f"{place} has no {TOKENIZER}, only {' and '.join(forms)}",
        (
            "convert it once with transformers (a .model also needs sentencepiece and protobuf), by "
            f"AutoTokenizer.from_pretrained({repo!r}).save_pretrained('converted'), and give that folder as ",
            Flag("tokenizer"),
        ),
    )


def parse_configs(name: str, files: dict[str, bytes]) -> Configs:
    import json  # Model configs hold Infinity, which msgspec refuses.

    configs = {}
    for file, data in files.items():
        try:
            value = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise CorpusError(f"the {file} of {name} is not valid JSON ({error})", "get a sound copy") from None
        configs[file] = value if isinstance(value, dict) else {}
    return configs


def _from_hub(name: str) -> tuple[str, bytes, Configs]:
    """The name pinned to a commit, its tokenizer.json, and its configs."""
    from corpus_cli.core.net import models

    name, files = models.model_files(name, [TOKENIZER, *_CONFIGS])
    if TOKENIZER not in files:
        raise _not_converted(name, models.file_names(name))
    data = files.pop(TOKENIZER)
    # Only where it counts, so that a cache that lacks it still serves offline.
    if b'"added_tokens_decoder"' not in files.get("tokenizer_config.json", b""):
        files |= models.model_files(name, [TOKENIZER, _LEGACY_TOKENS])[1]
        del files[TOKENIZER]
    return name, data, parse_configs(name, files)


def _from_disk(name: str) -> tuple[str, bytes, Configs]:
    path = Path(name, TOKENIZER) if os.path.isdir(name) else Path(name)
    if os.path.isdir(name) and not path.is_file():
        raise _not_converted(name, os.listdir(name))
    if not path.is_file():
        raise CorpusError(f"there is no tokenizer at {path}", ("check ", Flag("tokenizer")))
    if path.name in _OTHER_FORMS and not path.with_name(TOKENIZER).exists():
        raise _not_converted(str(path.parent), os.listdir(path.parent))
    if path.name in _OTHER_FORMS:
        raise CorpusError(f"{path} is not a {TOKENIZER}", ("give its folder, which has one, as ", Flag("tokenizer")))
    beside = [path.with_name(file) for file in (*_CONFIGS, _LEGACY_TOKENS)]
    configs = {file.name: file.read_bytes() for file in beside if file.is_file()}
    return name, path.read_bytes(), parse_configs(name, configs)


def read_tokenizer(name: str) -> tuple[str, bytes, Configs]:
    is_local = os.path.isabs(name) or name.endswith(".json") or name.startswith(".")
    return _from_disk(name) if is_local else _from_hub(name)


class _Model(msgspec.Struct):
    vocab: Any


class _Spec(msgspec.Struct):
    """A tokenizer.json less its merges, which are most of it."""

    model: _Model
    added_tokens: Any = None
    post_processor: Any = None


def read_spec(name: str, data: bytes) -> tuple[dict[str, int], Any]:
    """Each token's id, and the post-processor."""
    try:
        spec = msgspec.json.decode(data, type=_Spec)
        vocabulary = spec.model.vocab
        ids = vocabulary if isinstance(vocabulary, dict) else {piece: i for i, (piece, _) in enumerate(vocabulary)}
        return ids | {token["content"]: token["id"] for token in spec.added_tokens or []}, spec.post_processor
    except (msgspec.DecodeError, ValueError, KeyError, TypeError):
        raise CorpusError(f"{name} is not a {TOKENIZER}", "save one with transformers' save_pretrained") from None


def _configured_eos(name: str, configs: Configs, ids: dict[str, int]) -> str:
    added = configs.get("tokenizer_config.json", {}).get("added_tokens_decoder", {})
    ids = configs.get(_LEGACY_TOKENS, {}) | {token["content"]: int(i) for i, token in added.items()} | ids
    found: dict[str, str] = {}
    for file in _CONFIGS:
        config = configs.get(file, {})
        if token := config.get("eos_token"):
            found.setdefault(token["content"] if isinstance(token, dict) else token, file)
        numbers = config.get("eos_token_id")
        for number in numbers if isinstance(numbers, list) else [] if numbers is None else [numbers]:
            found.setdefault(next((token for token, i in ids.items() if i == number), f"id {number}"), file)
    if len(found) != 1:
        named = " and ".join(f"{token!r} in {config}" for token, config in found.items())
        trouble = f"disagree on the EOS token: {named}" if found else "name no EOS token"
        raise CorpusError(
            f"the configs of {name} {trouble}", ("give the token that ends a document with ", Flag("eos_token"))
        )
    return next(iter(found))


def _vocabulary(name: str, sha256: str, ids: dict[str, int], eos_token: str, bos_token: str | None) -> Vocabulary:
    for flag, token in ((Flag("eos_token"), eos_token), (Flag("bos_token"), bos_token)):
        if token and token not in ids:
            raise CorpusError(f"{token!r} is not a token of {name}", ("give ", flag, " as its vocabulary spells it"))
    bos_id = ids[bos_token] if bos_token else None
    return Vocabulary(name, sha256, max(ids.values()) + 1, eos_token, ids[eos_token], bos_token or None, bos_id)


def find_vocabulary(name: str, eos_token: str | None, bos_token: str | None, folder: Path) -> Vocabulary:
    """Resolve a Hub name, a tokenizer.json, a folder or "bytes", and keep a copy of the tokenizer in `folder`."""
    name = absolute(name)
    if name == BYTES:
        return _vocabulary(name, BYTES, BYTE_SPECIALS, eos_token or "<eos>", bos_token)
    if name.strip().lower() in (BYTES, "byte"):
        raise CorpusError(f"there is no tokenizer {name!r}", f"did you mean {BYTES!r}?")
    name, data, configs = read_tokenizer(name)
    ids, post_processor = read_spec(name, data)
    try:
        eos_token = eos_token or _configured_eos(name, configs, ids)
        # To transformers, the configs belong to the file of this name, and to no other in their folder.
        is_theirs = not os.path.isfile(name) or os.path.basename(name) == TOKENIZER
        if is_theirs and (completed := with_added_tokens(data, ids, configs, (eos_token, bos_token))):
            data, (ids, _) = completed, read_spec(name, completed)
        conventions = conventions_of(eos_token, ids, post_processor, configs.get("tokenizer_config.json", {}))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CorpusError(
            f"{name} or its configs list tokens in a malformed way", "save it anew with transformers' save_pretrained"
        ) from None
    vocabulary = _vocabulary(name, hashlib.sha256(data).hexdigest(), ids, eos_token, bos_token)
    if not has_copy(folder, vocabulary):
        write_bytes(copy_path(folder, vocabulary), data)
    if read_receipt(_conventions_path(folder, vocabulary), Conventions) != conventions:
        write_receipt(_conventions_path(folder, vocabulary), conventions)
    return vocabulary


def rechecked(vocabulary: Vocabulary, folder: Path) -> Vocabulary:
    """A vocabulary that `folder` holds from an earlier run, for use in place of asking for it again.

    Release 0.1.0 overlooked the tokens that configs add, and kept no conventions. What it resolved is resolved once
    more, at the same commit. Where the original is out of reach the copy has to serve, and `remarks` says so.
    """
    known = read_receipt(_conventions_path(folder, vocabulary), Conventions)
    if vocabulary.sha256 == BYTES or (known and not known.unknown):
        return vocabulary
    try:
        return find_vocabulary(vocabulary.source, vocabulary.eos_token, vocabulary.bos_token, folder)
    except CorpusError:
        write_receipt(_conventions_path(folder, vocabulary), Conventions(unknown=True))
        return vocabulary


def remarks(vocabulary: Vocabulary, folder: Path, eos_was_given: bool) -> list[CorpusError]:
    """What a user should know of the vocabulary before documents are encoded with it. None of it stops the work."""
    if conventions := read_receipt(_conventions_path(folder, vocabulary), Conventions):
        return list(departures(conventions, vocabulary, eos_was_given))
    return []
