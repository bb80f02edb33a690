"""The mask of a token file."""

import h5py
import numpy as np
import pytest

from corpus_cli.core import token_files
from corpus_cli.core.manifest import Vocabulary


def _documents(seed, count):
    """Ids, and for some of them which are trained."""
    random = np.random.default_rng(seed)
    documents = [random.integers(0, 256, random.integers(2, 30)) for _ in range(count)]
    return [
        (ids, np.r_[False, random.random(len(ids) - 1) < 0.6] if random.random() < 0.7 else None) for ids in documents
    ]


def _write(path, vocabulary, *batches):
    with token_files.token_writer(path, vocabulary) as writer:
        for batch in batches:
            masks = [t if t is None else np.flatnonzero(np.diff(np.r_[True, t, True])) for _, t in batch]
            writer.add([ids for ids, _ in batch], [7] * len(batch), masks)
        return writer.finish(path.name)


@pytest.mark.parametrize("count", [3, 400])
@pytest.mark.parametrize("bos", [[], [257]])
def test_a_mask_names_the_untrained_ids_whether_written_at_once_or_joined(tmp_path, bos, count):
    vocabulary = Vocabulary("bytes", "bytes", 258, "<eos>", 256, (bos and "<bos>") or None, (bos and 257) or None)
    batches = [_documents(1, count), [(np.arange(5), None)], _documents(2, count)]
    whole = _write(tmp_path / "whole.h5", vocabulary, *batches)
    with token_files.token_writer(tmp_path / "joined.h5", vocabulary) as writer:
        for batch in batches:
            writer.append(tmp_path, _write(tmp_path / "part.h5", vocabulary, batch))
        assert writer.finish("whole.h5") == whole

    ids, trained = [], []
    for document, flags in (pair for batch in batches for pair in batch):
        ids += [*bos, *document, 256] if flags is None else list(document)
        trained += [True] * (len(ids) - len(trained)) if flags is None else list(flags)
    data = (tmp_path / "whole.h5").read_bytes()
    mask = np.frombuffer(data[token_files.mask_range(whole)], token_files.INDEX)
    with h5py.File(tmp_path / "whole.h5") as file:
        assert (file["tokens"][:].tolist(), file["mask"][:].tolist(), file.attrs["version"]) == (ids, mask.tolist(), 2)
    assert (~token_files.untrained(mask, 0, len(ids))).tolist() == trained
    assert whole.mask.tokens == trained.count(False)

    assert token_files.is_intact(tmp_path, whole, vocabulary)
    at = whole.layout.mask + 8
    (tmp_path / "whole.h5").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    assert not token_files.is_intact(tmp_path, whole, vocabulary)
