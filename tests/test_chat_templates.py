"""Finding, running and pinning chat templates."""

import json
import shutil

import pytest

import corpus_cli as api
from corpus_cli import CorpusError, TokenizeSettings, tokenize
from corpus_cli.core.chat import sandbox
from corpus_cli.core.tasks import SERIAL
from corpus_cli.stages import shard_tasks
from tests import chats
from tests.chats import conversations, downloaded, of_messages, stored_chats, turns, write_records
from tests.support import corpus, prose, summary

EACH = "{%% for m in messages %%}%s{%% endfor %%}"
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "search", "arguments": {}}}]}


def _spelt(ids):
    return b"".join({256: b"<EOS>", 257: b"<BOS>"}.get(i) or bytes([i]) for i in ids).decode()


def _written(workspace, template, **settings):
    """Each document's text, and its trained stretches."""
    tokenize(workspace, TokenizeSettings("bytes", chat_template=template, **settings))
    return [(_spelt(ids), list(map(_spelt, trained))) for ids, trained in stored_chats(workspace)]


@pytest.mark.parametrize(
    ("template", "turn"),
    [
        (chats.CHATML, "{}<|im_end|>"),
        (EACH % "{{ m.role }}: {{ m.content }}{{ '\\n' }}", "{}\n"),
        (EACH % "<{{ m.role }}>{{ m.content }}{{ eos_token }} ", "{}<EOS>"),
        (
            EACH % "[{{ m.role }}]{{ '</think>' if m.role == 'assistant' }}{{ m.content }}<eos>"
            + "{{ '[assistant]<think>' if add_generation_prompt }}",
            "</think>{}<EOS>",
        ),
        (EACH % "{{ bos_token ~ m.role }} {{ m.content }}" + "{{ bos_token }}", "{}<BOS>"),
        (
            chats.BLOCKS.replace(" + eos_token }}{% endgeneration %}", " }}{% endgeneration %}<eos>").replace(
                "{% else %}{{ m.content }}", "{% else %}{{ m.content }}<eos>"
            ),
            "{}<EOS>",
        ),
    ],
)
def test_each_answer_is_trained_with_whatever_ends_it(tmp_path, template, turn):
    messages = conversations(1, 40, ["\nassistant: x", "\nuser: x", "<assistant>", "<eos>", "<|im_end|>", "é"])
    written = _written(of_messages(tmp_path, messages), template)
    wanted = [[turn.format(m["content"]) for m in chat if m["role"] == "assistant"] for chat in messages]
    assert [trained for _, trained in written] == wanted


def test_a_text_beside_a_conversation_keeps_its_bos_and_eos_and_is_all_trained(tmp_path):
    workspace, template = of_messages(tmp_path, ["a", turns("q", "r"), "b"]), EACH % "{{ m.role[0] }}:{{ m.content }};"
    assert _written(workspace, template, bos_token="<bos>") == [
        ("<BOS>a<EOS>", ["<BOS>a<EOS>"]),
        ("u:q;a:r;", ["r;"]),
        ("<BOS>b<EOS>", ["<BOS>b<EOS>"]),
    ]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (EACH % "{{ m.content }}", "cannot be told apart .* nothing before them"),
        (EACH % "<bos>{{ m.content }}<eos>", "cannot be told apart .* 2 messages of the assistant's give 4"),
        (EACH % "{{ m.content }}<eos>", "cannot be told apart .* before the user's too"),
        ("{{ messages[-1].content }}", "cannot be told apart .* every message"),
        (EACH % "{% generation %}{{ m.content }}{% endgeneration %}", "cannot be told apart"),
        ("\n{% for m in messages %}", r"not valid \(line 2"),
        ("{{ [1, 2] | random }}", "No filter named 'random'"),
        ("{{ messages | map('string') }}", "prints a Python object"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for over"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "ran for over"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"),
        ("{{ 'a' * 10**12 }}", "over 4 MiB"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ 'a'.ljust(10**12) }}", "pads"),
        ("{{ '%9999999999s' % 'a' }}", "width"),
        ("{{ ('a' * 10**6).replace('a', 'a' * 10**6) }}", "over 4 MiB"),
        ("{{ range(99999) | join('a' * 10**6) }}", "over 4 MiB"),
        ("{% set a = 'a' * 10**6 %}{% for _ in range(99999) %}{{ a }}{% endfor %}", "over 4 MiB"),
        *(
            ("{% set n = namespace(a='a') %}{% for _ in range(99) %}{% set n.a = " + twice + " %}{% endfor %}", "over")
            for twice in ("n.a + n.a", "n.a ~ n.a", "[n.a, n.a]")
        ),
        ("missing.jinja", "'missing.jinja' is no file"),
        (None, "bytes has no chat template.*--chat-template"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(tmp_path, monkeypatch, template, words):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    with pytest.raises(CorpusError, match=words):
        _written(of_messages(tmp_path, [turns("q", "r")]), template)


@pytest.mark.parametrize(
    ("template", "chat", "words"),
    [
        (chats.INST, [{"role": "tool", "content": "3"}], "Only system, user and assistant may speak"),
        (chats.CHATML, [*turns("q"), CALL], "does not write that call"),
        (
            EACH % "{{ '[INST]' ~ m.content ~ '[/INST]' if m.role == 'user' else m.content ~ '<eos>' }}",
            [*turns("q"), {"role": "tool", "content": "3"}, {"role": "assistant", "content": "r"}],
            "another role's message",
        ),
        (
            EACH % "<{{ m.role }}>{{ m.content }}{{ '!' if m.tool_calls else '<eos>' }}",
            [*turns("q"), CALL, {"role": "tool", "content": "3"}],
            "does not end a tool call",
        ),
        (EACH % "<{{ m.role }}>{{ m.content | replace('<bos>', '') }}<eos>", turns("<bos>", "r"), "holds '<bos>'"),
    ],
)
def test_a_conversation_that_the_template_cannot_write_is_named(tmp_path, template, chat, words):
    with pytest.raises(CorpusError, match=f"^chat.jsonl:2: .*{words}"):
        _written(of_messages(tmp_path, [turns("q", "r"), chat]), template)


def test_conversations_with_nothing_to_train_are_told_of(tmp_path):
    settings, told = TokenizeSettings("bytes", chat_template=chats.CHATML), []
    tokenize(workspace := of_messages(tmp_path, [turns("q", "r"), turns("s")]), settings, progress=told.append)
    assert stored_chats(workspace)[1][1] == [] and "1 of them, such as chat.jsonl:2, have no such turn" in str(told)
    api.remove(workspace, ["chat.jsonl:1"])
    with pytest.raises(CorpusError, match="no conversation has a turn"):
        tokenize(workspace, settings)


def test_the_clock_stands_still(tmp_path):
    [(text, _)] = _written(of_messages(tmp_path, [turns("q", "r")]), "{{ strftime_now('%d %b %Y %T') }}" + chats.CHATML)
    assert text.startswith("26 Jul 2024 00:00:00<")


def test_a_template_is_found_in_each_place_that_transformers_keeps_one(tmp_path, gpt2):
    workspace, folder = of_messages(tmp_path, [turns("q", "r")]), shutil.copytree(gpt2, tmp_path / "tokenizer")

    def opening(choice=None):
        tokenize(workspace, TokenizeSettings(str(folder), chat_template=choice))
        return chr(33 + stored_chats(workspace)[0][0][0])

    def configure(value):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": value}))

    configure([{"name": "brief", "template": f"A {chats.CHATML}"}])
    with pytest.raises(CorpusError, match=r"no default chat template.*one of brief"):
        opening()
    assert opening("brief") == "A"
    configure(f"B {chats.CHATML}")
    assert opening() == "B"
    (folder / "chat_template.jinja").write_text(f"C {chats.CHATML}", "utf-8-sig")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_text(f"D {chats.CHATML}")
    assert [opening(), opening("rag"), opening(str(folder / "tokenizer_config.json"))] == ["C", "D", "B"]


def test_a_new_template_redoes_only_the_conversations_wherever_they_lie(tmp_path):
    plain = write_records(tmp_path / "a.jsonl", [{"messages": text} for text in prose(1, 5)])
    workspace = downloaded(tmp_path, plain, write_records(tmp_path / "b.jsonl", [{"messages": turns("q", "r")}]))
    first, second = (
        tokenize(workspace, TokenizeSettings("bytes", chat_template=template), executor)
        for template, executor in ((chats.CHATML, SERIAL), (chats.INST, api.Processes(2)))
    )
    assert second.shards_tokenized == 1 and first.manifest.sha256 != second.manifest.sha256
    assert first.manifest.shards[1].train.path != second.manifest.shards[1].train.path
    assert first.manifest.template.path in [str(path.relative_to(workspace.root)) for path in api.prune(workspace)]
    assert api.verify(workspace) and _spelt(stored_chats(workspace)[-1][0]) == "<BOS>[INST] q [/INST] r <EOS>"


def test_masked_tokens_can_be_counted_pushed_and_pulled(tmp_path):
    [(text, _)] = _written(workspace := of_messages(tmp_path, [turns("q", "r")]), chats.CHATML)
    assert api.stats(workspace).total.tokens == len(text)
    api.push(workspace, store := (tmp_path / "store").as_uri())
    api.pull(pulled := api.Workspace(tmp_path / "pulled"), store)
    assert api.verify(pulled) and stored_chats(pulled) == stored_chats(workspace)
    assert [json.loads(path.read_text())["templates"] for path in pulled.tokens.glob("*.json")] == [
        {"default": chats.CHATML}
    ]


def test_a_shard_in_parts_gives_the_same_tokens(tmp_path, monkeypatch):
    source = write_records(
        tmp_path / "a.jsonl", [{"messages": chat} for chat in conversations(2, 50, ["long " * 2000])] * 3
    )
    settings = TokenizeSettings("bytes", validation_fraction=0.3, chat_template=chats.CHATML)
    whole = tokenize(downloaded(tmp_path / "whole", source), settings).manifest
    monkeypatch.setattr(shard_tasks, "PART_BYTES", 1 << 19)
    assert tokenize(downloaded(tmp_path / "parts", source), settings).manifest == whole
    assert whole.shards[0].validation.mask


def test_a_lock_pins_the_template_by_its_content_and_moves_with_it(tmp_path):
    (first := tmp_path / "first").mkdir()
    write_records(first / "chat.jsonl", [{"messages": turns("q", "r")}])
    (first / "chat.jinja").write_text(chats.INST)
    (first / "recipe.toml").write_text(
        '[download]\nsources = "chat.jsonl"\ntext-field = "messages"\nno-dedup = true\n'
        '[tokenize]\ntokenizer = "bytes"\nchat-template = "chat.jinja"'
    )
    built = api.build(workspace := api.Workspace(tmp_path / "a"), api.read_recipe(first / "recipe.toml"))
    api.pin(workspace, first / "chat.lock")
    moved = first.rename(tmp_path / "moved")
    (moved / "chat.jinja").write_text(chats.INST, newline="\r\n")
    again = summary("build", "--lock", moved / "chat.lock", "--dir", tmp_path / "b", "--workers", 1)
    assert again["manifest_sha256"] == built.manifest.sha256
    (moved / "chat.jinja").write_text(chats.INST + "{# Another #}")
    with pytest.raises(CorpusError, match="the chat template is another"):
        api.build(locked := api.Workspace(tmp_path / "b", moved / "chat.lock"), api.recipe_of(locked.lock))
    done = corpus("tokenize", "--chat-template", "chat.jinja", "--dir", tmp_path / "b", "--workers", 1, cwd=moved)
    assert "1 documents are conversations" in done.stderr
