"""A user's function as a filter."""

import copy
import json
import pickle
from pathlib import Path

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.stages.filter.user_code import Document, describe_function, run


def write(folder, source):
    (folder / "mine.py").write_bytes(source if isinstance(source, bytes) else source.encode())
    return f"{folder}/mine.py:keep"


def apply(folder, body, texts=("one",), top="import json, os, sys"):
    """The body begins on line 3."""
    function = pickle.loads(pickle.dumps(describe_function(write(folder, f"{top}\ndef keep(d):\n    {body}\n"))))
    return run(function, [f"a.jsonl:{i + 1}" for i in range(len(texts))], texts, [{"n": 5} for _ in texts])


def test_the_example_drops_edits_and_measures():
    function = describe_function(f"{Path(__file__).parents[1]}/examples/clean.py:clean")
    texts = ["Subscribe to continue reading", "Read more here\nab12", "Share this"]
    assert run(function, ["a:1", "a:2", "a:3"], texts, [{}, {"url": "https://a.org"}, {}]) == (
        [texts[0], "ab12", texts[2]],
        ["paywall", None, "left_blank"],
        {"digit_share": [None, 0.5, 0.0], "secure": [None, True, False]},
    )


@pytest.mark.parametrize(
    ("body", "text", "reason", "columns"),
    [
        *((f"return {answer}", "one", None, {}) for answer in ("None", "True", "d")),
        ("return False", "one", "keep", {}),
        ("import numpy; return numpy.int8(1) > 2", "one", "keep", {}),
        ("d.text = 'two'; return 'spam'", "one", "spam", {}),
        ("d.drop('spam'); return d", "one", "spam", {}),
        ("d.text += '\\ud800'", "one\ufffd", None, {}),
        ("d['text'] = d['text'] * d['n']; d['m'] = d.get('absent', 'n' in d)", "one" * 5, None, {"m": [True]}),
        ("d.columns.update(a=d.name, b=None)", "one", None, {"a": ["a.jsonl:1"], "b": [None]}),
        ("d.columns = {'a': json.dumps(d.fields)}", "one", None, {"a": ['{"n": 5}']}),
        ("import numpy; d.columns['a'] = numpy.float32(0.5)", "one", None, {"a": [0.5]}),
    ],
)
def test_a_function_keeps_drops_edits_and_adds_columns(tmp_path, body, text, reason, columns):
    assert repr(apply(tmp_path, body)) == repr(([text], [reason], columns))


@pytest.mark.parametrize(
    ("statement", "line", "words"),
    [
        ("1 / 0", 4, "ZeroDivisionError: division by zero"),
        ("json.loads(d.text)", 4, "JSONDecodeError"),
        ("sys.exit(0)", 4, "SystemExit: 0"),
        ("raise ValueError('a\\n\\x1b[0m')", 4, r"ValueError: a\\n\\x1b"),
        ("d.text = None", 4, "must be a str, not NoneType"),
        ("d.txt = 'x'", 4, "AttributeError"),
        ("d.columns['a'] = [1]", 4, "'a' must be .* not list"),
        ("d.columns['a'] = 2**63", 4, "64 bits"),
        ("d.columns['a b'] = 1", 4, "name must be"),
        ("d.fields['n'] = 1", 4, "fields cannot be changed"),
        ("return 0.5", 2, "returned float"),
        ("return d.text", 2, "assign document.text"),
        ("return d.text * 50", 2, "assign document.text"),
    ],
)
def test_a_failure_names_the_document_the_line_and_the_exception(tmp_path, statement, line, words):
    with pytest.raises(CorpusError, match=rf"^{tmp_path}/mine.py, line {line}: keep failed on a.jsonl:2: .*{words}"):
        apply(tmp_path, f"if d.text == 'two':\n        {statement}", ["one", "two"])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = 1\ndef keep(d)\n", "mine.py, line 2: SyntaxError"),
        ("def keeps(d): pass", "no function 'keep'; did you mean 'keeps'"),
        ("def keep(d): pass".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(tmp_path, source, words):
    with pytest.raises(CorpusError, match=words):
        describe_function(write(tmp_path, source))


def test_a_missing_file_or_function_and_a_failing_import_are_named(tmp_path):
    with pytest.raises(CorpusError, match=r"absent\.py: there is no such file"):
        describe_function(f"{tmp_path}/absent.py:keep")
    with pytest.raises(CorpusError, match=r"--python takes FILE\.py:FUNCTION"):
        describe_function("mine.py")
    with pytest.raises(CorpusError, match="line 1: loading it failed: ModuleNotFoundError"):
        apply(tmp_path, "pass", top="import no_such_module")


def test_only_the_bytes_that_were_hashed_run(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef keep(d): return 'first'"
    function = describe_function(write(tmp_path, source))
    write(tmp_path, source.replace("first", "other"))
    with pytest.raises(CorpusError, match="changed"):
        run(function, ["a:1"], ["one"], [{}])
    assert not (tmp_path / "ran").exists()
    write(tmp_path, source)
    assert run(function, ["a:1"], ["one"], [{}])[1] == ["first"]


def test_a_file_from_windows_with_dataclasses_and_a_main_block_loads(tmp_path):
    source = "\ufeffimport dataclasses\n@dataclasses.dataclass\nclass A:\n  x: 'int'\nkeep = lambda d: A('é').x\n"
    source += "if __name__ == '__main__':\n  1 / 0\n"
    assert run(describe_function(write(tmp_path, source.replace("\n", "\r\n"))), ["a:1"], ["one"], [{}])[1] == ["é"]


def test_what_it_prints_goes_to_stderr(tmp_path, capfd):
    apply(tmp_path, "print('b'); os.system('echo c')", top="import os; print('a')")
    print("ours")
    printed = capfd.readouterr()
    assert (printed.out, printed.err) == ("ours\n", "a\nb\nc\n")


@pytest.mark.parametrize(
    "change",
    [
        *("f.pop('meta')", "f.popitem()", "f.clear()", "f |= {'a': 1}", "f['meta']['a'] = 1", "del tags[0]"),
        *("tags.append(1)", "tags.reverse()", "tags += [1]", "tags[0] = 1", "tags[1].clear()", "d['meta'].clear()"),
    ],
)
def test_no_change_to_the_fields_is_silently_lost_and_a_copy_may_be_changed(change):
    record = {"meta": {"tags": ["b", {"a": 1}]}}
    document = Document("a:1", "one", copy.deepcopy(record))
    with pytest.raises(TypeError, match="fields cannot be changed"):
        exec(change, {"d": document, "f": document.fields, "tags": document.fields["meta"]["tags"]})
    mine = copy.deepcopy(document.fields)
    exec(change, {"d": mine, "f": mine, "tags": mine["meta"]["tags"]})
    assert mine != record == json.loads(json.dumps(document.fields))


def test_a_function_reads_fields_of_the_deepest_nesting():
    record = json.loads('{"a":' * 500 + "1" + "}" * 500)
    assert Document(fields=record).fields == record
