"""Find the chat template, and keep a copy of it with all else that shapes a conversation's ids."""

import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from corpus_cli.core import added_tokens, vocabulary
from corpus_cli.core.errors import CorpusError, Flag, some
from corpus_cli.core.files import fingerprint, write_bytes
from corpus_cli.core.manifest import Stored, Vocabulary
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.settings import KIB

VERSION = 1  # Of the file, and of how conversations become ids and masks.
DEFAULT, TOOL_USE = "default", "tool_use"
MAX_TEMPLATE = 256 * KIB  # Characters.
MAX_CONFIG = 64 * KIB * KIB
_FILE, _FOLDER, _LEGACY = "chat_template.jinja", "additional_chat_templates", "chat_template.json"


class Special(Struct, frozen=True):
    id: int
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class ChatTemplate(Struct, frozen=True):
    version: int
    templates: dict[str, str]  # DEFAULT, and TOOL_USE if there is one for conversations that have tools.
    variables: dict[str, str]  # bos_token, eos_token and the like, as the tokenizer's configs name them.
    specials: dict[str, Special]


def is_inline(choice: str) -> bool:
    return "{{" in choice or "{%" in choice


def absolute(choice: str | None, folder: Path = Path()) -> str | None:
    """The choice in a form that means the same from any working directory."""
    path = folder / os.path.expanduser(choice or "")
    return os.path.abspath(path) if choice and not is_inline(choice) and os.path.isfile(path) else choice or None


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise CorpusError("it is not UTF-8 text", "save it as UTF-8", file=name) from None


def _named(config: dict[str, Any], name: str) -> dict[str, str]:
    """The templates of a tokenizer_config.json: one, or a list of them with their names."""
    given = config.get("chat_template") or {}
    try:
        if isinstance(given, list):
            given = {entry["name"]: entry["template"] for entry in given}
        return msgspec.convert({DEFAULT: given} if isinstance(given, str) else given, dict[str, str])
    except (KeyError, TypeError, msgspec.ValidationError):
        raise CorpusError("its chat_template is neither a text nor a list of named ones", file=name) from None


def _from_file(path: str) -> dict[str, str]:
    with open(path, "rb") as file:
        data = file.read(MAX_CONFIG)
    if not path.endswith(".json"):
        return {DEFAULT: _text(data, path)}
    return _named(vocabulary.parse_configs(path, {"content": data})["content"], path)


def _of_tokenizer(source: str, config: dict[str, Any], choice: str | None) -> dict[str, str]:
    """As in transformers, files of templates take the place of the config's."""
    names = {f"{_FOLDER}/{name}.jinja": name for name in (DEFAULT, TOOL_USE, choice) if name and "/" not in name}
    if os.path.exists(source):
        folder = Path(source if os.path.isdir(source) else os.path.dirname(source))
        paths = [folder / _FILE, folder / _LEGACY, *sorted(folder.glob(f"{_FOLDER}/*.jinja"))]
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    else:
        from corpus_cli.core.net import models

        # The client warns if it finds none of the files that it is asked for.
        files = models.model_files(source, [vocabulary.TOKENIZER, _FILE, _LEGACY, *names])[1]
        files.pop(vocabulary.TOKENIZER, None)
    legacy = {_LEGACY: files.pop(_LEGACY, b"{}")}
    found = {
        DEFAULT if file == _FILE else Path(file).stem: _text(data, f"{source}/{file}") for file, data in files.items()
    }
    return found or _named(config, source) or _named(vocabulary.parse_configs(source, legacy)[_LEGACY], source)


def _chosen(source: str, config: dict[str, Any], choice: str | None) -> dict[str, str]:
    if choice and is_inline(choice):
        return {DEFAULT: choice}
    if choice and os.path.isfile(choice):
        source, known, choice = choice, _from_file(choice), None
    else:
        known = {} if source == vocabulary.BYTES else _of_tokenizer(source, config, choice)
    if (choice or DEFAULT) in known:
        return (
            {DEFAULT: known[choice]} if choice else {name: known[name] for name in (DEFAULT, TOOL_USE) if name in known}
        )
    fix = ("give a .jinja file", f", or one of {some(known, 20)}," * bool(known), " as ", Flag("chat_template"))
    if choice:
        raise CorpusError(f"{choice[:200]!r} is no file, and no chat template of {source}", fix)
    raise CorpusError(f"{source} has no {'default ' * bool(known)}chat template, which conversations need", fix)


def _resolve(folder: Path, tokens: Vocabulary, choice: str | None) -> ChatTemplate:
    if tokens.sha256 == vocabulary.BYTES:
        config, variables = {}, {"bos_token": "<bos>", "eos_token": "<eos>"}
        specials = {token: Special(number) for token, number in vocabulary.BYTE_SPECIALS.items()}
    else:
        configs, data = vocabulary.read_tokenizer(tokens.source)[2], vocabulary.copy_path(folder, tokens).read_bytes()
        config, listed = configs.get("tokenizer_config.json", {}), added_tokens.listed_in(data)
        added = added_tokens.completed(listed, vocabulary.read_spec(tokens.source, data)[0], configs)
        specials = {text: msgspec.convert(token, Special) for text, token in added.items() if token.get("special")}
        # GPT-2's configs name none; its class in transformers does.
        variables = {"eos_token": tokens.eos_token} | ({"bos_token": tokens.bos_token} if tokens.bos_token else {})
        variables |= added_tokens.named_tokens(configs)
    templates = _chosen(tokens.source, config, choice)
    if max(map(len, templates.values())) > MAX_TEMPLATE:
        raise CorpusError(f"the chat template has over {MAX_TEMPLATE:,} characters", ("check ", Flag("chat_template")))
    return ChatTemplate(VERSION, templates, variables, specials)


def find_template(folder: Path, tokens: Vocabulary, choice: str | None) -> Stored:
    """The copy, by its path within `folder`, which has the tokenizer's. The Hub is asked only once for a commit.

    `choice` is a file, the name of one of the tokenizer's templates, a template itself, or None for the tokenizer's.
    """
    is_pinned = not (os.path.exists(tokens.source) or (choice and os.path.isfile(choice)))
    receipt = folder / ".chat" / f"{fingerprint(VERSION, tokens, choice)[:32]}.json"
    if is_pinned and (known := read_receipt(receipt, Stored)) and known.is_intact(folder):
        return known
    data = msgspec.json.encode(_resolve(folder, tokens, choice), order="sorted")
    sha256 = hashlib.sha256(data).hexdigest()
    if not (copy := Stored(f"chat-template-{sha256[:12]}.json", sha256)).is_intact(folder):
        write_bytes(folder / copy.path, data)
    if is_pinned:
        write_receipt(receipt, copy)
    return copy
