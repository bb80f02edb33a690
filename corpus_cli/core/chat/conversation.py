"""A document that is a list of messages.

To every stage it is a text: what its messages say, with a blank line between. Only those that need the messages ask
whether a text is a `Conversation`.
"""

import json
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.text.records import Bad, strings_of

Message = dict[str, Any]
ASSISTANT = "assistant"
TOOLS = "tools"  # The field of a record that describes the tools which its conversation may call.
BETWEEN = "\n\n"
REASONING = ("reasoning_content", "thinking", "reasoning")
SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", ASSISTANT), ASSISTANT),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def has_message_keys(keys: Container[str]) -> bool:
    return ("role" in keys and ("content" in keys or "tool_calls" in keys)) or ("from" in keys and "value" in keys)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and has_message_keys(value)


def with_strings(value: Any, change: Callable[[str], str], keys: bool = False) -> Any:
    """A copy of a record in which each string is changed, and with `keys` each key too."""
    if isinstance(value, str):
        return change(value)
    if not isinstance(value, dict | list):
        return value
    copy: Any = {} if isinstance(value, dict) else value.copy()
    # A comprehension takes a second frame for each level, and a record may have 500 levels.
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        copy[change(key) if keys and isinstance(key, str) else key] = with_strings(item, change, keys)
    return copy


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class _Malformed(Exception):
    """Its arguments are those of a `Bad`."""


def _role_and_content(message: object) -> tuple[str, Any]:
    if not isinstance(message, dict):
        raise _Malformed("a message is not an object")
    if isinstance(role := message.get("role"), str) and role:
        return role, message.get("content")
    if not isinstance(speaker := message.get("from"), str):
        raise _Malformed("a message has no role", "each needs 'role' and 'content', or 'from' and 'value'")
    if speaker.lower() not in SHAREGPT_ROLES:
        advice = f"it is from {speaker[:40]!r}; use human, gpt, system or tool, or write 'role' and 'content'"
        raise _Malformed("a message is from an unknown speaker", advice)
    return SHAREGPT_ROLES[speaker.lower()], message.get("value")


def _text_of(part: object) -> str:
    if isinstance(part, dict) and part.get("type") in (None, *_TEXT_PARTS):
        part = part.get("text")
    if not isinstance(part, str):
        raise _Malformed("a message has a part that is not text", "images, sound and files cannot be tokenized")
    return part


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """What has a tool call's `name` and `arguments`."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def _arguments(calls: object) -> list[str]:
    """The strings in the arguments of tool calls."""
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise _Malformed("tool_calls is not a list of objects")
    return strings_of([function_of(call).get("arguments") for call in calls])


def _said(messages: list[Any]) -> list[str]:
    """What the messages say: each one's reasoning, its content, and the arguments of its tool calls."""
    said: list[str] = []
    for message in messages:
        content, start = _role_and_content(message)[1], len(said)
        if isinstance(content, str) and len(message) == 2:
            said.append(content)
            continue
        said += [message[key] for key in REASONING if isinstance(message.get(key), str)]
        if isinstance(content, str | list):
            said += [content] if isinstance(content, str) else map(_text_of, content)
        elif content is not None:
            raise _Malformed("a message's content is not text")
        if calls := message.get("tool_calls"):
            said += _arguments(calls)
        elif content is None and len(said) == start:
            raise _Malformed("a message has no content", "only one with tool_calls may go without")
    return list(filter(None, said))


def _standard(message: Message) -> Message:
    """As transformers hands it to a template, but that its content is always one string."""
    role, content = _role_and_content(message)
    if isinstance(content, str) and len(message) == 2:
        return {"role": role, "content": content}
    standard = {key: value for key, value in message.items() if value is not None and key not in ("from", "value")}
    if (reasoning := next((standard[key] for key in REASONING if key in standard), None)) is not None:
        standard = {"thinking": reasoning, **standard, "reasoning_content": reasoning}
    if not standard.get("tool_calls"):
        standard.pop("tool_calls", None)
    return standard | {
        "role": role,
        "content": content if isinstance(content, str) else "".join(map(_text_of, content or ())),
    }


class Conversation(str):
    """`field` and `tools_field` are the values that the record holds. `conversation_of` makes one."""

    __slots__ = ("field", "is_from_table", "tools_field")
    field: list[Any]
    tools_field: Any
    is_from_table: bool  # A table gives every object the keys of all the others, as nulls.

    @property
    def messages(self) -> list[Message]:
        """Each has a `role`, and a `content` that is a string."""
        if self.is_from_table:
            return [_standard(message if len(message) == 2 else _without_nulls(message)) for message in self.field]
        return list(map(_standard, self.field))

    @property
    def tools(self) -> list[Any] | None:
        """Tables often hold them as JSON text, since their schemas differ."""
        tools = _without_nulls(self.tools_field) if self.is_from_table else self.tools_field
        if not tools:
            return None
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools) if isinstance(tools, str) else tools
            if isinstance(tools, list):
                tools = [json.loads(tool) if isinstance(tool, str) else tool for tool in tools]
                if all(isinstance(tool, dict) for tool in tools):
                    return tools or None
        raise CorpusError(f"its field {TOOLS!r} is not a list of objects")

    def changes(self, text: str) -> dict[str, str]:
        """What each string of the messages has become in an edited text. The edit must have kept every line."""
        lines, changes, start = text.split("\n"), {}, 0
        if len(lines) != self.count("\n") + 1:
            raise RuntimeError("an edit added or cut lines of a conversation, so its messages cannot be told apart")
        for old in _said(self.field):
            stop = start + old.count("\n") + 1
            changes[old], start = "\n".join(lines[start:stop]), stop + 1
        return changes

    def edited(self, text: str) -> "Conversation":
        if text == self:
            return self
        changes = self.changes(text)
        field = with_strings(self.field, lambda string: changes.get(string, string))
        return _conversation(text, field, self.tools_field, self.is_from_table)


def _conversation(text: str, field: list[Any], tools: Any, is_from_table: bool) -> Conversation:
    conversation = Conversation(text)
    conversation.field, conversation.tools_field, conversation.is_from_table = field, tools, is_from_table
    return conversation


def conversation_of(field: list[Any], tools: Any = None, is_from_table: bool = False) -> Conversation | Bad:
    try:
        return _conversation(BETWEEN.join(_said(field)), field, tools, is_from_table)
    except _Malformed as malformed:
        return Bad(*malformed.args)


def as_field(text: str) -> Any:
    """A document as its record holds it."""
    return text.field if isinstance(text, Conversation) else text


def edited(old: str, new: str) -> str:
    """A document after an edit that kept every line. A conversation stays one."""
    return old.edited(new) if isinstance(old, Conversation) else new


def with_text(value: Any, old: str, new: str) -> Any:
    """A record with an edited text wherever it held the old one. Formats differ in where that is."""
    changes = old.changes(new) if isinstance(old, Conversation) else {old: new}
    return with_strings(value, lambda string: changes.get(string, string))
