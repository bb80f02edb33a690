"""Conversations as documents: read, deduplicated, filtered, shown and exported."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import corpus_cli as api
from corpus_cli.commands.answers import shown_text
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.settings import ReadSettings
from corpus_cli.core.shards import current_shards
from corpus_cli.core.text.documents import Reader
from corpus_cli.core.text.records import Request
from tests.chats import conversations, downloaded, of_messages, turns, write_records

CALL = {"type": "function", "function": {"name": "mail", "arguments": {"to": "ann@lee.org"}}}
WITH_TOOLS = [
    {"role": "user", "content": "Write to ann@lee.org.\n\nThanks"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Sent to bob@ray.org"},
    {"role": "assistant", "content": "Cafe\u0301: done, ann@lee.org"},
]


def _read(path, field="messages", **settings):
    skipped = {}
    reader = Reader(Request(path.name, ReadSettings(field, **settings)), skipped.__setitem__)
    return [text for batch in reader.read(path) for text in batch.texts], skipped


def _saved(folder, form, records):
    path = folder / f"chat.{form}"
    if form == "jsonl":
        return write_records(path, records)
    if form == "json":
        path.write_text(json.dumps(records if records[1:] else records[0], indent=1))
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=7)
    else:
        with pa.ipc.new_stream(path, (table := pa.Table.from_pylist(records)).schema) as writer:
            writer.write_table(table)
    return path


def _current(workspace):
    return [text for shard in current_shards(workspace.chain()) for batch in shard.documents() for text in batch.texts]


def _exported(workspace, out):
    [path] = api.export(workspace, "jsonl", out)
    return list(map(json.loads, io.TextIOWrapper(zstandard.open(path))))


@pytest.mark.parametrize("count", [0, 20])
@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "arrow"])
def test_every_format_gives_the_same_messages_and_advises_their_field(tmp_path, form, count):
    chats, tools = [WITH_TOOLS, *conversations(1, count)], [{"name": "mail"}]
    path = _saved(tmp_path, form, [{"id": "a long name " * 9, "messages": chat, "tools": tools} for chat in chats])
    texts, _ = _read(path)
    assert [text.messages for text in texts] == [[m | {"content": m["content"] or ""} for m in chat] for chat in chats]
    assert texts[1:] == ["\n\n".join(message["content"] for message in chat) for chat in chats[1:]]
    assert texts[0].count("ann@lee.org") == 3 and texts[0].tools == tools
    with pytest.raises(CorpusError, match=r"--text-field messages( |$)"):
        _read(path, "text")


def test_other_spellings_of_a_conversation_give_the_same_messages(tmp_path):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    spellings = [
        {"m": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo\ufffd", "weight": None}]},
        {"m": turns(parts, ["Yo\ufffd"])},
        {"m": turns("Hi", "Yo\ud800"), "score": float("nan")},
    ]
    texts, _ = _read(write_records(tmp_path / "a.jsonl", spellings), "m")
    assert [text.messages for text in texts] == [turns("Hi", "Yo\ufffd")] * 3


def test_a_malformed_conversation_is_a_bad_record_with_its_reason(tmp_path):
    cases = {
        "a message has no content": turns("Hi", None),
        "a message's content is not text": turns("Hi", 4),
        "a message has a part that is not text": turns([{"type": "image", "url": "a.png"}], "A cat"),
        "a message is not an object": [*turns("Hi"), "Yo"],
        "a message has no role": [*turns("Hi"), {"content": "Yo"}],
        "a message is from an unknown speaker": [{"from": "Ann", "value": "Hi"}],
        "tool_calls is not a list of objects": [{"role": "assistant", "tool_calls": "f()"}],
        "field 'messages' is not a string": ["Hi", "Yo"],
        "blank": turns("", " "),
    }
    path = write_records(tmp_path / "a.jsonl", [{"messages": chat} for chat in cases.values()])
    assert _read(path, max_bad_fraction=1) == ([], dict(enumerate(cases, 1)))


def test_dedup_and_find_see_the_contents_and_not_the_roles(tmp_path):
    first, second = conversations(2, 2)
    as_sharegpt = [{"from": "gpt", "value": message["content"]} for message in first]
    workspace = of_messages(tmp_path, [first, second, as_sharegpt], dedup=True)
    api.dedup(workspace)
    assert [text.messages for text in _current(workspace)] == [first, second]
    found = [[each.document for each in api.find(workspace, text=text)] for text in (second[1]["content"], "assistant")]
    assert found == [["chat.jsonl:2"], []]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_masking_and_normalizing_reach_every_message_and_every_copy(tmp_path, form):
    record = {"prompt": WITH_TOOLS[0]["content"], "messages": WITH_TOOLS}
    workspace = downloaded(tmp_path, _saved(tmp_path, form, [record]))
    api.filter(workspace, api.FilterSettings(normalize="nfc", mask_pii=True))
    text = json.dumps(record, ensure_ascii=False).replace("e\u0301", "é")
    wanted = json.loads(text.replace("ann@lee.org", "email@example.com").replace("bob@ray.org", "email2@example.com"))
    standard = [message | {"content": message["content"] or ""} for message in wanted["messages"]]
    shown = api.show(workspace, f"chat.{form}:1")
    assert _current(workspace)[0].messages == shown.messages == standard
    assert shown.fields == {"prompt": wanted["prompt"]} and "[tool]\nSent to email2@example.com" in shown_text(shown)
    as_table = pa.Table.from_pylist([wanted]).to_pylist()
    assert _exported(workspace, tmp_path / "jsonl") == ([wanted] if form == "jsonl" else as_table)
    assert pq.read_table(api.export(workspace, "parquet", tmp_path / "parquet")[0]).to_pylist() == as_table


def test_line_rules_cut_the_texts_beside_a_conversation_and_nothing_from_it(tmp_path):
    good = "".join(f"This is whole sentence number {i}, which ann@lee.org wrote.\n" for i in range(6))
    chat = turns("Menu\n" + good, good + "x = 1")
    workspace = of_messages(tmp_path, [good + "Menu", chat])
    api.filter(workspace, api.FilterSettings(rules=("c4",), mask_pii=True))
    text, conversation = _current(workspace)
    assert "Menu" not in text and not api.show(workspace, "chat.jsonl:2").cuts
    assert conversation.messages == json.loads(json.dumps(chat).replace("ann@lee.org", "email@example.com"))


def test_a_function_may_judge_a_conversation_by_its_messages_and_may_not_edit_it(tmp_path):
    (code := tmp_path / "code.py").write_text(
        "def long(document):\n    document.text = document.text.strip()\n    return len(document.messages) > 2\n"
        "def shout(document):\n    document.text = document.text.upper()\n"
    )
    workspace = of_messages(tmp_path, [turns("a", "b"), turns("c", "d", "e", "f")])
    api.filter(workspace, api.FilterSettings(python=(f"{code}:long",)))
    assert [text.messages for text in _current(workspace)] == [turns("c", "d", "e", "f")]
    with pytest.raises(CorpusError, match=r"line 5: shout failed on chat.jsonl:1: .* conversation cannot be edited"):
        api.filter(workspace, api.FilterSettings(python=(f"{code}:shout",)))


def test_masking_keeps_the_escapes_of_arguments_that_are_json_text(tmp_path):
    def chat(address):
        function = {"name": "mail", "arguments": json.dumps({"body": f"Write to\n{address}"})}
        call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        return [{"role": "user", "content": f"I am {address}"}, call]

    workspace = of_messages(tmp_path, [chat("josé@lee.org")])
    api.filter(workspace, api.FilterSettings(mask_pii=True))
    assert [text.messages for text in _current(workspace)] == [chat("email@example.com")]
