import pickle

import msgspec
import pytest

from corpus_cli.core import settings
from corpus_cli.core.errors import CorpusError, Flag, UsageError


def test_an_error_keeps_its_parts_and_its_type_across_processes():
    raised = UsageError("no field '--text-field'", ("choose one with ", Flag("text_field")), place="line 3")
    error = pickle.loads(pickle.dumps(raised)).about("a.jsonl").about("b.jsonl")
    assert type(error) is UsageError and (error.file, error.place) == ("a.jsonl", "line 3")
    assert str(error) == "a.jsonl, line 3: no field '--text-field'; choose one with --text-field"
    assert str(error.worded("{}=".format)) == "a.jsonl, line 3: no field '--text-field'; choose one with text_field="
    assert str(CorpusError("a sentence")) == "a sentence"


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        (settings.ReadSettings, "text_field max_bad_fraction max_record_size"),
        (
            settings.DedupSettings,
            "shingle_width threshold num_perm bands exact decontaminate decontaminate_width memory",
        ),
        (settings.TokenizeSettings, "tokenizer eos_token bos_token validation_fraction engine"),
    ],
)
def test_default_settings_store_the_fields_of_version_1_and_no_others(kind, stored):
    spelt_out = msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(kind())), type=kind)
    assert list(msgspec.to_builtins(kind())) == list(msgspec.to_builtins(spelt_out)) == stored.split()
