"""Write a conversation with a chat template, and find the assistant's turns in what it wrote.

1. Any string in a message that could pass for the template's own, such as a special token, is hidden behind a number.
2. The template is rendered, once.
3. If it has {% generation %}, those blocks are the turns. If not, a turn runs from the assistant's header through the
   string that ends a turn. Both are learnt beforehand, by rendering a probe. Where the template has no such ending, a
   mark is put at the end of each of the assistant's contents.

The turns that are found must be as many as the assistant's messages. Whenever a message was changed for the search,
the conversation is rendered as it came too, and the two texts must agree.
"""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from corpus_cli.core.chat.conversation import ASSISTANT, Message, function_of, with_strings
from corpus_cli.core.chat.sandbox import CLOSE, OPEN, Template
from corpus_cli.core.conventions import TURN_ENDS
from corpus_cli.core.errors import CorpusError, Flag, Words

END, HIDE = "\ua492", "\ua493"
_MARKS = (OPEN, CLOSE, END, HIDE)
_HIDDEN = re.compile(f"{HIDE}([0-9]+){HIDE}")
_BLOCK_MARKS = re.compile(f"[{OPEN}{CLOSE}]")
_BLOCK = re.compile(f"{OPEN}([^{OPEN}{CLOSE}]*){CLOSE}")
_SPEAKERS = ("user", ASSISTANT)
_PROBE = ("Firstquestion7", "Firstanswer7", "Lastquestion7", "Lastanswer7")
_USE_TAGS: Words = (
    "put {% generation %} and {% endgeneration %} around what the assistant writes in a copy of it, and give that as ",
    Flag("chat_template"),
)


class Written(NamedTuple):
    """The text in pieces that are, in turn, not trained and trained. They still have numbers for the `hidden`."""

    pieces: list[str]
    hidden: list[str]

    def revealed(self, text: str) -> str:
        return _HIDDEN.sub(lambda match: self.hidden[int(match[1])], text) if self.hidden else text


def any_of(strings: Iterable[str]) -> str:
    """A pattern that prefers the longest, as tokenizers do."""
    return "|".join(map(re.escape, sorted(filter(None, strings), key=lambda string: (-len(string), string)))) or "(?!)"


def _indistinct(why: str) -> CorpusError:
    return CorpusError(f"the assistant's turns cannot be told apart in the chat template, as {why}", _USE_TAGS)


def _with_end(message: Message) -> Message:
    """The mark comes before any white space, which the template may trim."""
    said = message["content"].rstrip()
    return message | {"content": said + END + message["content"][len(said) :]}


def _check_calls(messages: list[Message], trained: list[str]) -> None:
    """A template that passes over a tool call would teach the model to say nothing there."""
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if isinstance(name := function_of(call).get("name"), str) and not any(name in piece for piece in trained):
            fix = ("give one that does with ", Flag("chat_template"))
            raise CorpusError(f"it calls the tool {name[:60]!r}, and the chat template does not write that call", fix)


class Writer:
    """`specials` are the tokenizer's special tokens. `tools` are for the probe, if the template needs some."""

    def __init__(self, source: str, variables: dict[str, str], specials: Collection[str], tools: Any = None) -> None:
        self._template, self._specials = Template(source, variables), specials
        self._atoms = re.compile(rf"{any_of(specials)}|</?\w+>|\w+|.", re.DOTALL).findall
        probe = [{"role": ("user", ASSISTANT)[i % 2], "content": text} for i, text in enumerate(_PROBE)]
        try:
            text = self._template.render(probe, tools)
        except CorpusError as error:
            if "system" not in str(error).lower():
                raise
            text = self._template.render(probe := [{"role": "system", "content": "System7"}, *probe], tools)
        if re.search(" at 0x[0-9a-f]{6}", text):
            raise CorpusError("the chat template prints a Python object, whose address differs between runs")
        self._has_blocks, text = OPEN in text, _BLOCK_MARKS.sub("", text)
        self._header = self._space = self._ending = ""
        self._closing = re.compile("(?!)")
        if gaps := re.fullmatch("(?s).*?" + "(.*?)".join(_PROBE) + "(.*)", text):
            self._learn_ending(gaps[2], gaps[4])
            if not self._has_blocks:
                self._learn_header(gaps[1], probe[:-3], tools)
        elif not self._has_blocks:
            raise _indistinct("it does not write every message, in order and as it is")
        controls = [*specials, *_MARKS, self._header, self._ending]
        self._controls, self._initials = re.compile(any_of(controls)), {control[0] for control in controls if control}
        trained = "".join(self.write(probe, tools, 0).pieces[1::2])
        if _PROBE[3] not in trained or _PROBE[0] in trained or _PROBE[2] in trained:
            raise _indistinct("what it marks as the assistant's is not the assistant's messages alone")
        # The probe then passes only as its turns alternate. After a system message, the questions would be trained.
        if gaps and self._header and self._header in gaps[2]:
            raise _indistinct(f"it writes {self._header[:60]!r} before the user's too")

    def _shared(self, left: str, right: str) -> str:
        """What both begin with. It ends inside no word, tag or special token."""
        pairs = zip(self._atoms(left), self._atoms(right))
        return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _learn_ending(self, after_first: str, after_last: str) -> None:
        shared = self._shared(after_first, after_last)
        specials = [atom for atom in self._atoms(shared) if atom in self._specials]
        # Some templates close the answer with one token, and then the turn with another.
        self._ending = next(
            (atom for atom in specials if atom in TURN_ENDS), specials[0] if specials else shared.strip()
        )
        # With no ending of its own, a turn ends at the special token that follows it, such as the next header.
        unended = rf"{END}(?:\s*(?:{any_of(self._specials)})|{re.escape(shared)})?"
        self._closing = re.compile(re.escape(self._ending) or unended)

    def _learn_header(self, gap: str, question: list[Message], tools: Any) -> None:
        """`gap` lies between a question and its answer. The header is what of it does not end the question."""
        asked, prompted = (self._template.render(question, tools, 0, wanted) for wanted in (False, True))
        header = gap[len(self._shared(gap, asked.rpartition(_PROBE[0])[2])) :].lstrip() or gap.lstrip()
        # What the template adds after its own prompt is for the model to write.
        header = self._shared(header, prompted[len(self._shared(asked, prompted)) :].lstrip()) or header
        self._header, self._space = header.rstrip(), header[len(header.rstrip()) :]
        if not self._header:
            raise _indistinct("it writes nothing before them")

    def _hide(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any, list[str]]:
        hidden: list[str] = []

        def number(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{HIDE}{len(hidden) - 1}{HIDE}"

        if not tools and all(len(message) == 2 for message in messages):
            said = "\n".join([text for message in messages for text in message.values()])
            # A search for one character is many times as fast as the pattern.
            if not (any(map(said.__contains__, self._initials)) and self._controls.search(said)):
                return messages, tools, hidden

        def hide(text: str) -> str:
            return self._controls.sub(number, text)

        # Plain words can be a header, so the roles and keys that a template looks for stay as they are.
        messages = [
            {
                key: value if key == "role" and value.isalnum() else with_strings(value, hide, keys=True)
                for key, value in message.items()
            }
            for message in messages
        ]
        return messages, with_strings(tools, hide, keys=True), hidden

    def _marked(self, messages: list[Message]) -> list[Message]:
        """With END where the assistant's contents end, or else in each message that no turn must run on into."""
        calls = [index for index, message in enumerate(messages) if "tool_calls" in message]
        # Where the header ends a question, as [/INST] does, another role's message may lie between it and the answer.
        roles = [message["role"] for message in messages]
        between = [i for i in range(1, len(roles) - 1) if roles[i + 1] == ASSISTANT and roles[i] not in _SPEAKERS]
        if self._has_blocks or (self._ending and not calls and not between):
            return messages
        if not self._ending and calls:
            raise _indistinct("it writes nothing that ends a tool call")
        if not self._ending:
            return [_with_end(message) if message["role"] == ASSISTANT else message for message in messages]
        return [
            _with_end(message) if index in between or (index - 1 in calls and roles[index] != ASSISTANT) else message
            for index, message in enumerate(messages)
        ]

    def _by_blocks(self, text: str) -> list[str]:
        pieces = _BLOCK.split(text)
        if any(OPEN in piece or CLOSE in piece for piece in pieces[::2]):
            raise _indistinct("its generation blocks are nested or cut")
        for index in range(1, len(pieces), 2) if self._ending else ():
            # A block that stops short of the end of its turn would give a model that never stops.
            before, ending, rest = pieces[index + 1].partition(self._ending)
            if ending and not before.strip() and self._ending not in pieces[index]:
                pieces[index : index + 2] = pieces[index] + before + ending, rest
        return pieces

    def _by_headers(self, text: str, turns: int) -> list[str]:
        header, pieces, done = self._header, list[str](), 0
        while (start := text.find(header, done)) >= 0 and (end := self._closing.search(text, start + len(header))):
            # Where the header ends a question, as [/INST] does, a question with no answer has one too.
            start = text.rfind(header, start, end.start()) + len(header)
            start += len(self._space) * text.startswith(self._space, start)
            pieces += text[done:start], text[start : end.end()]
            done = end.end()
        if len(pieces) != 2 * turns:
            raise _indistinct(
                f"{turns} messages of the assistant's give {len(pieces) // 2} turns after {header[:60]!r}"
            )
        if self._ending and any(END in piece for piece in pieces[1::2]):
            raise _indistinct(
                f"it does not end a tool call with {self._ending[:60]!r}, or writes another role's message after "
                f"{header[:60]!r}"
            )
        return [*pieces, text[done:]]

    def write(self, messages: list[Message], tools: Any, size: int) -> Written:
        """`size` is about the characters of the messages."""
        safe, safe_tools, hidden = self._hide(messages, tools)
        text = self._template.render(marked := self._marked(safe), safe_tools, size)
        if self._has_blocks:
            pieces = self._by_blocks(text)
        else:
            pieces = self._by_headers(text, [message["role"] for message in messages].count(ASSISTANT))
        _check_calls(safe, pieces[1::2])
        if marked is safe and not hidden:
            return Written(pieces, hidden)
        written = Written([piece.replace(END, "") for piece in pieces], hidden)
        as_it_came = self._template.render(messages, tools, size)
        if _BLOCK_MARKS.sub("", written.revealed("".join(written.pieces))) != _BLOCK_MARKS.sub("", as_it_came):
            if hidden:
                raise CorpusError(
                    f"a message holds {hidden[0][:60]!r}, and the chat template does not leave it as it is"
                )
            raise _indistinct("it rewrites the end of a message")
        return written
