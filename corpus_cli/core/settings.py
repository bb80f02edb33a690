"""The settings of each stage: frozen, checked once, and shared by flags, recipes and manifests."""

import os
import re
from functools import cache
from typing import Any, TypeVar, get_type_hints

from msgspec import Struct, ValidationError, convert, field, to_builtins
from msgspec.structs import force_setattr

from corpus_cli.core.errors import Flag, UsageError, Words, suggestion

T = TypeVar("T")
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
DEFAULT_SUBSET = "default"
PASSAGE_WIDTH = 13
EXTRACTORS = ("resiliparse", "trafilatura")
ENGINES = ("auto", "tokenizers", "gigatoken")


def parse_size(size: str | int) -> int:
    """Bytes, from a number or from text such as 512MiB or 50GB. A bare K, M, G or T is a power of 1024."""
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) *(?:([kmgt])(i?b|i)?|b)?", str(size).strip().lower())
    if not match:
        raise UsageError(f"{size!r} is not a size; write it like 512MiB, 50GB or a number of bytes")
    number, prefix, suffix = match.groups()
    return int(float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def require(condition: object, message: Words) -> None:
    if not condition:
        raise UsageError(message)


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} cannot be {value!r}; {suggestion(str(value), choices)}")


def check_subset_name(name: str) -> None:
    """It becomes a folder's name in exports."""
    is_plain = re.fullmatch(r"\w[\w.-]{0,59}", name)
    require(is_plain, f"a subset cannot be called {name!r}; use up to 60 letters, digits, dots, dashes and underscores")


def always(default: T) -> T:
    """The default of a field that is stored and hashed whatever its value, as all those of version 1 are."""
    return field(default_factory=lambda: default)  # msgspec omits no value that a factory makes.


_hints = cache(get_type_hints)


def _builtin(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item()  # A path, or a number of NumPy's.


class Settings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A field that is added later must not change old hashes, so it is left out while it is at its default.

    msgspec compares by identity for that: give such a field None, False, "" or () as its default.
    """

    def _check_types(self) -> None:
        """Give each value its field's type, or refuse it now: a manifest would refuse it only after all the work."""
        for name, kind in _hints(type(self)).items():
            if type(value := getattr(self, name)) is kind or (kind is float and type(value) is int):
                continue
            try:
                force_setattr(self, name, convert(to_builtins(value, enc_hook=_builtin), kind, strict=False))
            except (ValidationError, AttributeError, ValueError) as error:
                wanted = (
                    "a tuple of strings" if kind == tuple[str, ...] else f"of type {getattr(kind, '__name__', kind)}"
                )
                raise UsageError(f"{name} must be {wanted}, not {type(value).__name__}") from error


class ReadSettings(Settings, frozen=True):
    """How the bytes of a shard become documents.

    Args:
        text_field: The field or column that holds the text; dotted, for a nested one.
        max_bad_fraction: The share of a shard's records that may be skipped as bad.
        max_record_size: A record of more bytes is an error.
        separator: What splits plain text into documents: "line", "blank-line", or any other string.
        include: Globs. Only the files of a folder or an archive that fit one are taken.
        exclude: Globs. The files of a folder or an archive that fit one are left out.
        extract_html: Take the main text of HTML files, and of a text field that holds HTML. WARC pages always get it.
        extractor: "trafilatura", in place of the far quicker resiliparse.
    """

    text_field: str = always("text")
    max_bad_fraction: float = always(0.01)
    max_record_size: int = always(256 * MIB)
    separator: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    extract_html: bool = False
    extractor: str | None = None

    def __post_init__(self) -> None:
        for name in ("include", "exclude"):
            globs = getattr(self, name)  # An empty one turns remembered ones off.
            force_setattr(self, name, tuple(filter(None, [globs] if isinstance(globs, str) else globs)))
        if self.separator == "":  # It turns a remembered one off, and must hash as none does.
            force_setattr(self, "separator", None)
        require(isinstance(self.separator, str | None), "--separator must be line, blank-line or another string")
        self._check_types()
        require_choice("--extractor", self.extractor or EXTRACTORS[0], EXTRACTORS)
        if self.extractor in ("", EXTRACTORS[0]):  # The default must hash alike, whether or not it is named.
            force_setattr(self, "extractor", None)
        require(not re.search("[\ud800-\udfff]", self.separator or ""), "--separator must be UTF-8 text")
        require(all(self.text_field.split(".")), (Flag("text_field"), " must name a field, such as text or meta.body"))
        require(0 <= self.max_bad_fraction <= 1, (Flag("max_bad_fraction"), " must be from 0 to 1 (0.05 means 5%)"))
        require(0 < self.max_record_size < 2 * GIB, (Flag("max_record_size"), " must be above 0 and under 2GiB"))


class Network(Settings, frozen=True):
    """How patient a transfer is. It never changes what is fetched.

    Args:
        retries: Failed tries in a row before a shard is given up. By default `patience` alone decides.
        timeout: Seconds of silence that count as a stall.
        checkpoint_bytes: How often a transfer is synced, so that a later run can go on from there.
        patience: Seconds to keep trying while a transfer makes no progress. By default 600, unless `retries` is given.
    """

    retries: int | None = None
    timeout: float = 30.0
    checkpoint_bytes: int = 8 * MIB
    patience: float | None = None

    def __post_init__(self) -> None:
        self._check_types()
        require((self.retries or 0) >= 0, (Flag("retries"), " cannot be negative"))
        require(0 <= (self.patience or 0) <= 1e7, (Flag("patience"), " must be from 0 to 10,000,000 seconds"))
        require(0 < self.timeout <= 86_400, (Flag("timeout"), " must be a number of seconds, above 0 and up to a day"))
        require(self.checkpoint_bytes > 0, "checkpoint_bytes must be above 0")


class DownloadSettings(Settings, frozen=True):
    """What one subset is made of.

    Args:
        sources: Lists, URLs, hf:// sources, files, folders or globs. With none, those of the lock or the last run.
        read: How the shards become documents.
        dedup: Whether `tokenize` must wait for `dedup`.
        limit: Take only the first so many shards.
        allow_partial: Take a Hub data set whose Parquet conversion is partial.
        refresh: Ask the Hub and servers whether the sources changed.
        resume_only: Begin no shard from byte zero.
        cache_dir: Keep shards here, to share them between workspaces.
        network: Retries and time-outs.
        subset: The subset whose sources these are.
        base_url: What the relative lines of lists lead from.
        discard_raw: Let each raw shard go once it is extracted and filtered, in every subset. By default, as the lock
            or the last download did.
    """

    sources: tuple[str, ...] = ()
    read: ReadSettings = ReadSettings()
    dedup: bool = True
    limit: int | None = None
    allow_partial: bool = False
    refresh: bool = False
    resume_only: bool = False
    cache_dir: str | None = None
    network: Network = Network()
    subset: str = DEFAULT_SUBSET
    base_url: str | None = None
    discard_raw: bool | None = None

    def __post_init__(self) -> None:
        require(not isinstance(self.sources, str), "sources must be a tuple of strings, not one string")
        self._check_types()
        require(self.limit is None or self.limit > 0, "--limit must be at least 1")
        check_subset_name(self.subset)


class DedupSettings(Settings, frozen=True):
    """How duplicates are judged.

    Args:
        shingle_width: Words in a shingle.
        threshold: The Jaccard similarity to an earlier kept document from which a document is removed.
        num_perm: Hashes in a signature.
        bands: Slices of the signature that propose candidates. It must divide `num_perm`.
        exact: Confirm each removal by the true similarity.
        decontaminate: Files of evaluation sets. A document that quotes an item is removed.
        decontaminate_width: Words in a row that count as a quote.
        memory: Bytes for matching and judging, for all workers together. It changes no verdict.
        passages: Cut each long line that an earlier kept document holds.
        passage_width: Words from which a line is long. None stands for 13.
        within_subsets: Compare no two subsets.
        keep_symbols: Count each operator and mark as a word.
    """

    shingle_width: int = always(5)
    threshold: float = always(0.8)
    num_perm: int = always(128)
    bands: int = always(32)
    exact: bool = always(False)
    decontaminate: tuple[str, ...] = always(())
    decontaminate_width: int = always(13)
    memory: int = always(2 * GIB)
    passages: bool = False
    passage_width: int | None = None
    within_subsets: bool = False
    keep_symbols: bool = False

    def __post_init__(self) -> None:
        self._check_types()
        require(1 <= self.shingle_width <= 64, "--shingle-width must be from 1 to 64 words")
        require(0 < self.threshold <= 1, "--threshold must be above 0 and at most 1 (0.8 means 80% alike)")
        require(1 <= self.num_perm <= 1024, "--num-perm must be from 1 to 1024")
        require(1 <= self.bands <= 128, "--bands must be from 1 to 128")
        require(self.num_perm % self.bands == 0, f"--bands {self.bands} must divide --num-perm {self.num_perm}")
        require(1 <= self.decontaminate_width <= 64, "--decontaminate-width must be from 1 to 64 words")
        require(self.memory >= MIB, "--memory must be at least 1MiB; give it a unit, as in 2GiB")
        if self.passage_width == PASSAGE_WIDTH:  # It must hash as the default does.
            force_setattr(self, "passage_width", None)
        if self.passage_width is not None:
            require(1 <= self.passage_width <= 1000, "--passage-width must be from 1 to 1000 words")
            require(self.passages, "--passage-width goes with --passages")


class TokenizeSettings(Settings, frozen=True):
    """How documents become ids.

    Args:
        tokenizer: A Hub name (`NAME@REVISION` too), a tokenizer.json, a folder, or "bytes".
        eos_token: Ends each document. By default, the one that the tokenizer's configs name.
        bos_token: Begins each document. By default there is none.
        validation_fraction: The share of documents to hold out, chosen by a hash of their text.
        engine: "tokenizers", "gigatoken", or "auto" for the fastest that is installed and fits. The ids are the same.
        chat_template: Writes conversations: a .jinja file, the name of one of the tokenizer's templates, or a template
            itself. By default, the tokenizer's own.
    """

    tokenizer: str = always("openai-community/gpt2")
    eos_token: str | None = always(None)
    bos_token: str | None = always(None)
    validation_fraction: float = always(0.0)
    engine: str = always("auto")
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if self.chat_template == "":  # It turns a remembered one off.
            force_setattr(self, "chat_template", None)
        self._check_types()
        require(self.tokenizer, "--tokenizer must be a Hub name, a tokenizer.json, a folder, or bytes")
        require(0 <= self.validation_fraction < 1, "--validation-fraction must be from 0 to under 1 (0.01 means 1%)")
        require_choice("--engine", self.engine, ENGINES)
