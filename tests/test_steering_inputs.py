"""Steering takes its arguments as people have them, and its messages lead back to a run that resumes."""

import json
import warnings

import numpy as np
import pytest
import torch

from corpus_cli import TokenizeSettings, UsageError, Workspace, find, remove, tokenize
from loader import Source, TokenLoader
from tests.chats import of_messages, turns
from tests.support import prepare, prose, write_shards

TEXTS = [prose(seed, 12, (3, 20)) for seed in range(2)]
FIRST, SECOND = "part-000.jsonl:2", "part-001.jsonl:5"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("inputs"), TEXTS)


def loader(sources, **options):
    return TokenLoader(sources, **{"context_length": 32, "global_batch_size": 4, "steps": 40, **options})


def labels(batches):
    return [batch["labels"].tolist() for batch in batches]


def test_schedules_and_phases_from_json_give_the_same_run(root):
    options = {
        "context_length": {0: 16, 10: 32},
        "max_context_length": 32,
        "global_batch_size": {0: 4, 9: 6, 10: 8},
        "micro_batch_size": {0: 2, 10: 4},
        "phases": {9: {"a": 3}, 10: {"b": 9}},
    }
    typed, saved = (loader({"a": root, "b": root}, **its) for its in (options, json.loads(json.dumps(options))))
    assert labels(saved) == labels(typed) and saved.state_dict() == typed.state_dict()
    with pytest.raises(UsageError, match="gives step 0 twice"):
        loader(root, global_batch_size={0: 4, "0": 8})
    with pytest.raises(UsageError, match="a number, or a dict"):
        loader(root, global_batch_size=[(0, 4), (9, 8)])


def test_steps_may_be_ranges_arrays_and_tensors(root):
    every = labels(batches := loader(root))
    for skip in (range(3, 6), np.array([[3, 5], [5, 6]]), torch.tensor([[3, 6]])):
        assert labels(loader(root, skip=skip)) == every[:3] + every[6:]
    with pytest.raises(UsageError, match="skip must list ranges"):
        loader(root, skip=[range(0, 10, 5)])
    batches.seek(torch.tensor(38))
    assert labels(batches) == every[38:]


def test_several_takedown_files_count_together(root, tmp_path):
    files = [tmp_path / "may.txt", tmp_path / "june.txt"]
    for file, name in zip(files, (FIRST, SECOND)):
        file.write_text(name + "\n")
    assert labels(loader(root, exclude=files)) == labels(loader(root, exclude=[FIRST, SECOND]))
    assert labels(loader(root, exclude={"data": None})) == labels(loader(root))
    with pytest.raises(UsageError, match="a list of Path objects"):
        loader(root, exclude=list(map(str, files)))
    with pytest.raises(UsageError, match="give its `document`"):
        loader(root, exclude=find(Workspace(root), text=TEXTS[0][1]))


@pytest.mark.parametrize("name", ["exclude", "include", "chat_template"])
def test_a_workspace_refuses_what_only_raw_files_can_honour(root, name):
    with pytest.raises(UsageError, match=rf"Source\({name}=\.\.\.\) is for raw files"):
        loader(Source(root, **{name: "given.txt"}))


@pytest.mark.parametrize("name", ["include", "exclude"])
def test_globs_that_could_be_lost_on_the_way_are_refused(tmp_path, name):
    """An iterator would be spent before the files are listed, and a set has another order in each process."""
    write_shards(tmp_path / "raw", TEXTS)
    for given in (iter(["*1.jsonl"]), {"*0.jsonl", "*1.jsonl"}, tmp_path / "takedown.txt"):
        with pytest.raises(UsageError, match=f"{name} must be a glob of files, or a list"):
            loader(Source(tmp_path / "raw", **{name: given}), tokenizer="bytes", cache_dir=tmp_path / "cache")


def test_arguments_of_the_wrong_kind_are_named(root):
    with pytest.raises(UsageError, match="lock must be the path of a lock file"):
        loader(root, lock=True)
    with pytest.raises(UsageError, match="max_bad_fraction must be a number"):
        Source(root, max_bad_fraction="1%")
    with pytest.raises(UsageError, match=r"is a workspace.*a Source for each"):
        loader(Source([root, root]))


def test_a_takedown_given_as_globs_of_a_raw_source_is_pointed_out(tmp_path):
    write_shards(tmp_path / "raw", TEXTS)
    (takedown := tmp_path / "takedown.txt").write_text(FIRST + "\n")
    options = {"tokenizer": "bytes", "cache_dir": tmp_path / "cache"}
    for given in (str(takedown), [FIRST]):
        with pytest.warns(UserWarning, match=r"leaves out no document.*TokenLoader\(\.\.\., exclude="):
            loader(Source(tmp_path / "raw", exclude=given), **options)
    with warnings.catch_warnings(action="error"):
        loader(Source(tmp_path / "raw", exclude="*1.jsonl"), **options)


def test_the_advice_after_a_removal_leads_back_to_the_run(tmp_path):
    workspace = Workspace(root := prepare(tmp_path, TEXTS))
    wanted = labels(batches := loader(root, exclude=[FIRST]))[5:]
    batches.seek(5)
    state = batches.state_dict()
    remove(workspace, [FIRST])
    with pytest.warns(UserWarning, match="still served.*To resume a run, leave the tokens as they are.*exclude="):
        loader(root).load_state_dict(state)
    tokenize(workspace, TokenizeSettings("bytes"))
    with pytest.raises(UsageError, match=r"exclude=.*`corpus remove --undo` and `corpus tokenize`"):
        loader(root).load_state_dict(state)
    remove(workspace, [FIRST], undo=True)
    tokenize(workspace, TokenizeSettings("bytes"))
    (resumed := loader(root, exclude=[FIRST])).load_state_dict(state)
    assert labels(resumed) == wanted


def test_provenance_keeps_the_end_of_a_turn_where_a_row_ends(tmp_path):
    template = "{% for m in messages %}{{ m.role + ':' + m.content + eos_token }}{% endfor %}"
    workspace = of_messages(tmp_path, [turns("a", "b", "c", "d"), turns("e", "f")])
    tokenize(workspace, TokenizeSettings("bytes", chat_template=template))
    stretches = loader(workspace.root, context_length=1, global_batch_size=56).provenance(0, text=True)
    texts = sorted((its["offset"], its["text"]) for its in stretches if its["record"] == 1)
    assert "".join(text for _, text in texts) == "user:a<eos>assistant:b<eos>user:c<eos>assistant:d"
