"""Each document's language, by the model that resiliparse bundles or by a fastText model.

The bundled model compares a text's character n-grams with a profile of each language, and gives distances. Its score
here is the winner's lead over the runner-up, as a share of the runner-up's distance, scaled so that `CLEAR_LEAD` is 1.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import numpy as np

from corpus_cli.core.errors import CorpusError, Flag, UsageError, suggestion
from corpus_cli.core.files import fingerprint
from corpus_cli.core.text.records import Utf8
from corpus_cli.stages.filter import fasttext_models
from corpus_cli.stages.filter.model_files import ModelFiles, find_model, require_extra

VERSION = 1  # Of the samples and the scores.
UNKNOWN = "unknown"
DECIMALS = 4
# A longer text is judged by evenly spaced samples, which is three times as fast on web pages.
SAMPLES, SAMPLE_BYTES = 8, 500
MAX_DISTANCE = 1200  # resiliparse's own limit, past which its answer is mostly wrong.
CLEAR_LEAD = 0.15  # Wrong answers mostly lead by under 0.05.
_LETTER = re.compile(r"[^\W\d_]")


@dataclass(frozen=True)
class LanguageModel:
    source: str  # "resiliparse 2.1.0", an absolute path, or a Hub name pinned to its commit.
    sha256: str  # It covers all that decides the two columns.
    labels: tuple[str, ...]
    files: ModelFiles | None = None  # None for the bundled model.

    def choose(self, languages: Iterable[str]) -> tuple[str, ...]:
        """Languages as typed, in the model's own spelling. `eng` stands for `eng_Latn`, and for any other script."""
        chosen: set[str] = set()
        for typed in languages:
            wanted = typed.strip().removeprefix(fasttext_models.PREFIX).lower().replace("-", "_")
            spelt = {label: label.lower().replace("-", "_") for label in self.labels}
            found = [label for label in spelt if spelt[label] == wanted]
            found = found or [label for label in spelt if spelt[label].startswith(f"{wanted}_")]
            if not found:
                near = [label for label in spelt if spelt[label].startswith(wanted[:2])]  # en for English or en-US.
                raise UsageError(
                    (Flag("language"), f" names {typed!r}, which {self.source} does not know"),
                    f"did you mean {near[0]!r}?" if len(near) == 1 else suggestion(wanted, near or self.labels),
                )
            chosen.update(found)
        return tuple(sorted(chosen))


def _bundled() -> LanguageModel:
    require_extra("web", "resiliparse", "telling languages apart")
    return _installed()


@cache
def _installed() -> LanguageModel:
    from resiliparse.parse.lang import supported_langs

    source = f"resiliparse {version('resiliparse')}"
    return LanguageModel(source, fingerprint(VERSION, source), (*supported_langs(), UNKNOWN))


def describe_language_model(name: str | None = None) -> LanguageModel:
    """The bundled model, or the fastText model of this file or Hub name."""
    if not name:
        return _bundled()
    files = find_model(name)
    if files.is_folder:
        raise CorpusError(
            (f"{files.source} is for transformers, and ", Flag("language_model"), " takes a fastText model"),
            ("give it as a ", Flag("classifier")),
        )
    labels = (*fasttext_models.labels_of(files), UNKNOWN)
    return LanguageModel(files.source, fingerprint(VERSION, files.sha256), labels, files)


def _documents(texts: Utf8) -> Iterator[memoryview]:
    ends, data = texts.ends.tolist(), memoryview(texts.text)
    return (data[start:end] for start, end in zip([0, *ends], ends))


def _sample(document: memoryview) -> str:
    if len(document) <= SAMPLES * SAMPLE_BYTES:
        return str(document, "utf-8")
    step = len(document) // SAMPLES
    starts = range((step - SAMPLE_BYTES) // 2, SAMPLES * step, step)
    return b" ".join([document[start : start + SAMPLE_BYTES] for start in starts]).decode(errors="ignore")


def _by_profiles(model: LanguageModel, texts: Utf8) -> Iterator[tuple[str, float]]:
    if _bundled() != model:
        raise CorpusError(f"a worker has {_bundled().source}, not {model.source}", "install one release on every node")
    from resiliparse.parse.lang import detect_fast

    for sample in map(_sample, _documents(texts)):
        nearest: Sequence = detect_fast(sample, cutoff=2**30, n_results=2)
        (language, distance), (_, runner_up) = nearest
        if distance > MAX_DISTANCE or not _LETTER.search(sample):
            yield UNKNOWN, 0.0
        else:
            yield language, min(1.0, (runner_up - distance) / max(runner_up, 1) / CLEAR_LEAD)


def _by_fasttext(files: ModelFiles, texts: Utf8) -> Iterator[tuple[str, float]]:
    for answer in fasttext_models.predict(files, [str(document, "utf-8") for document in _documents(texts)], 1):
        yield next(iter(answer.items()), (UNKNOWN, 0.0))


def identify(model: LanguageModel, texts: Utf8) -> tuple[list[str], np.ndarray]:
    """The columns `language` and `language_score`, which runs from 0 to 1."""
    answers = list(_by_fasttext(model.files, texts) if model.files else _by_profiles(model, texts))
    return [language for language, _ in answers], np.array([score for _, score in answers], float).round(DECIMALS)
