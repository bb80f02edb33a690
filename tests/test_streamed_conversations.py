"""A raw source of conversations gives the ids and labels of the same source tokenized."""

import shutil
from contextlib import closing
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpus_cli import CorpusError, TokenizeSettings, tokenize
from loader import Source, TokenLoader
from tests import chats
from tests.chats import conversations, downloaded, stored_chats, write_records


def _loader(folder, paths, tokenizer="bytes", template=None, **options):
    source = Source(list(map(str, paths)), text_field="messages", chat_template=template, max_epochs=1)
    options |= {"tokenizer": tokenizer, "cache_dir": folder / "cache", "block_size": 4000, "prefetch": 0}
    return TokenLoader(source, 2048, 1, packing="best_fit", **options)


def _trained(loader):
    """Each stretch of labels that is not -100."""
    with closing(loader):
        rows = [row for batch in loader for row in batch["labels"].tolist()]
    return sorted(list(run) for row in rows for is_trained, run in groupby(row, (-100).__ne__) if is_trained)


@pytest.mark.parametrize("order_version", [1, 2])
def test_streamed_and_prepared_conversations_train_the_same_answers(tmp_path, order_version):
    first, second = ([{"messages": chat} for chat in conversations(seed, 20, ["<eos>"])] for seed in (1, 2))
    pq.write_table(pa.Table.from_pylist(second), table := tmp_path / "b.parquet", row_group_size=5)
    paths = [write_records(tmp_path / "a.jsonl", first), table]
    tokenize(workspace := downloaded(tmp_path, *paths), TokenizeSettings("bytes", chat_template=chats.CHATML))
    wanted = sorted(turn for _, trained in stored_chats(workspace) for turn in trained)
    assert _trained(_loader(tmp_path, paths, template=chats.CHATML, order_version=order_version)) == wanted
    assert _trained(TokenLoader(Source(workspace.root, max_epochs=1), 2048, 1, packing="best_fit")) == wanted


def test_another_template_reuses_no_block_and_resumes_no_state(tmp_path, gpt2):
    paths, folder = [write_records(tmp_path / "a.jsonl", [{"messages": chats.turns("q", "r")}])], tmp_path / "tokenizer"
    shutil.copytree(gpt2, folder)
    with pytest.raises(CorpusError, match=r"has no chat template.*Source\(chat_template=\.\.\.\)"):
        _trained(_loader(tmp_path, paths, folder))
    (folder / "chat_template.jinja").write_text(chats.BLOCKS)
    loader = _loader(tmp_path, paths, folder)
    assert _trained(loader) == [[81, 50256]]
    _loader(tmp_path, paths, folder).load_state_dict(state := loader.state_dict())
    (folder / "chat_template.jinja").write_text(chats.BLOCKS.replace("m.content + eos_token", "m.content + '!'"))
    assert _trained(_loader(tmp_path, paths, folder)) == [[81, 0]]
    with pytest.raises(CorpusError, match="another chat template"):
        _loader(tmp_path, paths, folder).load_state_dict(state)


def test_a_block_with_nothing_to_train_is_warned_of(tmp_path):
    messages = [{"role": "human", "content": "q"}, {"role": "bot", "content": "r"}]
    paths = [write_records(tmp_path / "a.jsonl", [{"messages": messages}])]
    with pytest.warns(UserWarning, match="no message of the role 'assistant'"):
        assert _trained(_loader(tmp_path, paths, template=chats.CHATML)) == []
