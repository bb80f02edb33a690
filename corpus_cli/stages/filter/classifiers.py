"""Score documents with a fastText or a transformers classifier, for `--classifier NAME=MODEL`.

Float sums depend on the shapes of tensors and on the number of threads, so both are made to depend on the document
alone. On a CPU it runs by itself, unpadded, on one thread. On a GPU its own length picks one of a few fixed shapes, and
a batch is filled up to that shape. Other hardware sums in another order, which can move a score's last decimal.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corpus_cli.core.errors import CorpusError, Flag, UsageError, suggestion
from corpus_cli.core.files import fingerprint
from corpus_cli.stages.filter import fasttext_models
from corpus_cli.stages.filter.model_files import CONFIG, ModelFiles, find_model, require_extra

VERSION = 1  # Of how a score is derived.
DECIMALS = 4
MAX_TOKENS = 8192  # Of a document, where the model would take more.
MAX_CHARACTERS_PER_TOKEN = 32  # Text past this is not tokenized, since the model would not see it.
MIN_WIDTH, BATCH_TOKENS = 128, 16384  # The shapes on a GPU.
_POSITIVE = ("positive", "pos", "true", "yes", "1", "hq", "high", "good", "keep")


@dataclass(frozen=True)
class Classifier:
    name: str
    files: ModelFiles
    sha256: str  # It covers all that decides the two columns, but for their names and the device.
    labels: tuple[str, ...]  # A regression has none.
    label: str | None  # The one whose probability is the score. None for a regression, or for the likeliest.
    uses_gpu: bool = False  # Then one process should score, and it must not be forked from one that has used CUDA.

    @property
    def columns(self) -> tuple[str, str]:
        return self.name, f"{self.name}_label"


def _transformers_labels(files: ModelFiles) -> tuple[str, ...]:
    """Check the folder without importing transformers, which takes seconds."""
    try:
        config = json.loads(Path(files.path, CONFIG).read_bytes())
        names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
        labels = tuple(str(names[str(i)]) for i in range(len(names)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorpusError(f"its {CONFIG} is damaged ({error!r})", "get a sound copy", file=files.source) from None
    architectures = config.get("architectures") or []
    save = "save it with save_pretrained"
    if architectures and not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise CorpusError(f"it is a {architectures[0]}, not a sequence classifier", file=files.source)
    if not any(Path(files.path).glob("model*.safetensors")):
        raise CorpusError("it has no weights in safetensors, and pickles are not loaded", save, file=files.source)
    if not any(any(Path(files.path).glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model")):
        raise CorpusError("it has no tokenizer", f"{save} into the same folder", file=files.source)
    if config.get("quantization_config"):
        raise CorpusError("its weights are quantized", "give the model that they were made from", file=files.source)
    if len(labels) > 1 and config.get("problem_type") == "regression":
        raise CorpusError(f"it is a regression with {len(labels)} outputs, and a score is one", file=files.source)
    return labels if len(labels) > 1 else ()


def _has_gpu() -> bool:
    for module in ("transformers", "torch"):
        require_extra("transformers", module, "a transformers classifier")
    import torch

    return torch.cuda.is_available()


def _scored_label(typed: str, labels: tuple[str, ...], source: str) -> str | None:
    if not typed:
        positive = [label for label in labels if label.lower() in _POSITIVE]
        return (positive or labels)[-1] if len(labels) == 2 else None
    typed = typed.removeprefix(fasttext_models.PREFIX)
    found = [typed] if typed in labels else [label for label in labels if label.lower() == typed.lower()]
    if len(found) != 1:
        fix = suggestion(typed, labels) if labels else "it gives one number, so name no label"
        raise UsageError(f"{source} has no label {typed!r}", fix)
    return found[0]


def describe_classifier(typed: str) -> Classifier:
    """Find, check and hash `NAME=MODEL` or `NAME=MODEL:LABEL`. No weights are loaded."""
    name, _, model = map(str.strip, typed.partition("="))
    if not (name.isidentifier() and model):
        raise UsageError(
            (Flag("classifier"), f" takes NAME=MODEL, such as quality=model.bin, not {typed!r}"),
            "NAME is the new column's, of letters, digits and underscores",
        )
    label = ""
    if ":" in model.removeprefix("hf:") and not os.path.exists(os.path.expanduser(model)):
        model, _, label = model.rpartition(":")
    files = find_model(model)
    labels = _transformers_labels(files) if files.is_folder else fasttext_models.labels_of(files)
    scored = _scored_label(label, labels, files.source)
    sha256 = fingerprint(VERSION, files.sha256, scored)
    return Classifier(name, files, sha256, labels, scored, files.is_folder and _has_gpu())


class _Loaded(NamedTuple):
    tokenizer: Any
    model: Any
    max_tokens: int


@contextmanager
def _blaming(files: ModelFiles, doing: str, fix: str) -> Iterator[None]:
    try:
        yield
    except CorpusError:
        raise
    except Exception as error:  # Those of transformers, torch and safetensors share no base class.
        reason = str(error).strip().partition("\n")[0][:300]
        raise CorpusError(f"{doing} ({type(error).__name__}: {reason})", fix, file=files.source) from None


@cache
def _load(files: ModelFiles, on_gpu: bool) -> _Loaded:
    if not _has_gpu() and on_gpu:
        raise CorpusError("a worker has no GPU", "run on nodes that have one, or set CUDA_VISIBLE_DEVICES= to use none")
    import torch

    with _blaming(files, "cannot import transformers", 'in your clone, run `pip install ".[transformers]"`'):
        from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    path = files.verified()
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    with _blaming(files, "transformers cannot load it", "give a whole model that needs no code of its own"):
        tokenizer = AutoTokenizer.from_pretrained(path, **options)
        # By default, or if the config names one, transformers fetches kernels from the Hub, which are code too.
        options |= {"use_kernels": False, "attn_implementation": None}
        model, report = AutoModelForSequenceClassification.from_pretrained(
            path, use_safetensors=True, output_loading_info=True, **options
        )
        model = model.to("cuda" if on_gpu else "cpu", torch.float32).eval()
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random.
        raise CorpusError(f"it lacks the weights {missing[0]}", "give a trained classifier", file=files.source)
    positions = getattr(model.config, "max_position_embeddings", None) or 512
    # RoBERTa's positions begin after its padding index.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
    return _Loaded(tokenizer, model, min(tokenizer.model_max_length, positions - unused, MAX_TOKENS))


def _fixed_shapes(loaded: _Loaded, rows: list[Any]) -> Iterator[tuple[list[int], Any]]:
    """Documents' numbers, and their padded batch. Its width is the next power of two, and decides its height."""
    widths = defaultdict(list)
    for i, row in enumerate(rows):
        widths[min(max(MIN_WIDTH, 1 << (len(row["input_ids"]) - 1).bit_length()), loaded.max_tokens)].append(i)
    # Every batch has a short row: with no padding at all, transformers drops the mask and takes another kernel.
    filler = loaded.tokenizer("a")
    for width, numbers in widths.items():
        height = BATCH_TOKENS // width
        for first in range(0, len(numbers), height - 1):
            chosen = numbers[first : first + height - 1]
            batch = [rows[i] for i in chosen] + [filler] * (height - len(chosen))
            yield chosen, loaded.tokenizer.pad(batch, padding="max_length", max_length=width, return_tensors="pt")


def _logits(loaded: _Loaded, texts: Sequence[str], batched: bool) -> np.ndarray:
    import torch

    tokenizer, model, max_tokens = loaded
    limit = MAX_CHARACTERS_PER_TOKEN * max_tokens
    seen = slice(-limit, None) if tokenizer.truncation_side == "left" else slice(limit)
    rows = [tokenizer(text[seen], truncation=True, max_length=max_tokens) for text in texts]
    # A decoder finds its last token by the id of padding, and padding on the left moves positions.
    can_pad = tokenizer.pad_token_id is not None and tokenizer.padding_side == "right"
    if batched and can_pad and tokenizer.pad_token_id == getattr(model.config, "pad_token_id", None):
        batches = _fixed_shapes(loaded, rows)
    else:
        batches = (([i], row.convert_to_tensors("pt", prepend_batch_axis=True)) for i, row in enumerate(rows))
    logits, threads = np.empty((len(texts), model.config.num_labels)), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            for numbers, batch in batches:
                logits[numbers] = model(**batch.to(model.device)).logits[: len(numbers)].cpu().numpy()
    finally:
        torch.set_num_threads(threads)
    return logits


def _by_transformers(classifier: Classifier, texts: Sequence[str]) -> tuple[np.ndarray, list[str | None]]:
    loaded = _load(classifier.files, classifier.uses_gpu)
    with _blaming(classifier.files, "the classifier failed", ""):
        logits = _logits(loaded, texts, classifier.uses_gpu)
    if not np.isfinite(logits).all():
        raise CorpusError("it gives scores that are not numbers", "check its weights", file=classifier.files.source)
    if not classifier.labels:
        return logits[:, 0], [str(round(value)) for value in logits[:, 0].tolist()]
    if loaded.model.config.problem_type == "multi_label_classification":
        chances = np.exp(-np.logaddexp(0, -logits))
    else:
        chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    scores = chances[:, classifier.labels.index(classifier.label)] if classifier.label else chances.max(axis=1)
    return scores, [classifier.labels[i] for i in logits.argmax(axis=1)]


def _by_fasttext(classifier: Classifier, texts: Sequence[str]) -> tuple[np.ndarray, list[str | None]]:
    scores, labels = np.zeros(len(texts)), []
    answers = fasttext_models.predict(classifier.files, texts, len(classifier.labels) if classifier.label else 1)
    for i, answer in enumerate(answers):
        labels.append(next(iter(answer), None))
        scores[i] = answer.get(classifier.label or labels[-1] or "", 0.0)  # It leaves out the very unlikely.
    return scores, labels


def classify(classifier: Classifier, texts: Sequence[str]) -> tuple[np.ndarray, list[str | None]]:
    """The two columns: the score, and the likeliest label. A regression's label is its score as a whole number."""
    scores, labels = (_by_transformers if classifier.files.is_folder else _by_fasttext)(classifier, texts)
    return scores.round(DECIMALS), labels
