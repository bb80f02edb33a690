"""The tokens that transformers adds to a tokenizer.json from the configs beside it.

Where they change any id, they are written into our copy of the tokenizer, which then has a hash of its own. Otherwise
the copy is the file as it came. A special token in a text stays text, so a new one counts only as the EOS or BOS.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

Token = dict[str, Any]  # An entry of a tokenizer.json's `added_tokens`.
Configs = Mapping[str, dict[str, Any]]  # By file name.
_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def _token(given: str | Token, **overrides: bool) -> Token:
    fields: Token = ({"content": given} if isinstance(given, str) else given) | overrides
    special = bool(fields.get("special"))
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {"content": fields["content"]} | {flag: bool(fields.get(flag, value)) for flag, value in usual.items()}


def _config(configs: Configs) -> dict[str, Any]:
    config = configs.get("tokenizer_config.json", {})
    return config if "added_tokens_decoder" in config else config | configs.get("special_tokens_map.json", {})


def named_tokens(configs: Configs) -> dict[str, str]:
    """`eos_token` and the like, which chat templates may use."""
    config = _config(configs)
    return {key: _token(config[key])["content"] for key in _NAMED if config.get(key)}


def _configured(configs: Configs, listed: list[Token]) -> Iterator[Token]:
    """In the order in which transformers adds them. It reads the two older files only without added_tokens_decoder."""
    config = _config(configs)
    is_legacy = "added_tokens_decoder" not in config
    named = [_token(config[key], special=True) for key in _NAMED if config.get(key)]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    extra = [_token(token, special=True) for token in (extra.values() if isinstance(extra, dict) else extra)]
    if is_legacy:
        specials = {token["content"] for token in named + extra}
        by_id = {i: _token(text, special=text in specials) for text, i in configs.get("added_tokens.json", {}).items()}
        by_id |= {token["id"]: _token(token) for token in listed}
    else:
        by_id = {int(i): _token(token) for i, token in config["added_tokens_decoder"].items()}
    known = {token["content"] for token in [*listed, *by_id.values()]}
    named_texts = {token["content"] for token in named}
    for _, token in sorted(by_id.items()):
        yield token | {"special": token["special"] or token["content"] in named_texts}
    yield from (token for token in named + extra if token["content"] not in known)


def _matched(tokens: Collection[Token]) -> dict[str, Token]:
    """Those that are looked for in a text."""
    return {token["content"]: _token(token) for token in tokens if not token.get("special")}


def listed_in(data: bytes) -> list[Token]:
    return (
        msgspec.json.decode(msgspec.json.decode(data, type=dict[str, msgspec.Raw]).get("added_tokens", b"null")) or []
    )


def completed(listed: list[Token], ids: Mapping[str, int], configs: Configs) -> dict[str, Token]:
    """The added tokens of a tokenizer.json and of its configs, by their text."""
    tokens, free = {token["content"]: token for token in listed}, max(ids.values()) + 1
    for token in _configured(configs, listed):
        text = token["content"]
        # Whether a token is special is for tokenizer.json to say, if it lists the token.
        if text and (text not in tokens or token["special"] == bool(tokens[text].get("special"))):
            number = tokens[text]["id"] if text in tokens else ids.get(text, free)  # Whatever id the config gives it.
            tokens[text], free = {"id": number} | token, max(free, number + 1)
    return tokens


def with_added_tokens(
    data: bytes, ids: Mapping[str, int], configs: Configs, borders: Collection[str | None]
) -> bytes | None:
    """The tokenizer.json with its configs' tokens, or None if they change nothing. `borders` are the EOS and BOS."""
    tokens = completed(listed := listed_in(data), ids, configs)
    if _matched(tokens.values()) == _matched(listed) and not any(
        text in tokens and text not in ids for text in borders
    ):
        return None
    spec = msgspec.json.decode(data, type=dict[str, msgspec.Raw])  # Raw, so that no score is rounded anew.
    return msgspec.json.encode(spec | {"added_tokens": sorted(tokens.values(), key=lambda token: token["id"])})
