"""Recipes: a table of flags for each stage, in TOML."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from corpus_cli.core.chat import templates
from corpus_cli.core.errors import UsageError, suggestion
from corpus_cli.core.files import user_path
from corpus_cli.core.filter_settings import Filters, FilterSettings
from corpus_cli.core.net.urls import scheme_of
from corpus_cli.core.settings import (
    MIB,
    DedupSettings,
    DownloadSettings,
    Network,
    ReadSettings,
    TokenizeSettings,
    check_subset_name,
    parse_size,
    require,
)
from corpus_cli.core.vocabulary import absolute
from corpus_cli.stages.filter.rules.table import LANGUAGE_SCORE, LINE_RULES, RULES
from corpus_cli.stages.runners import Recipe

S = TypeVar("S", bound=msgspec.Struct)
_KEYS = {
    "download": {"sources", "no_dedup", "limit", "allow_partial", "cache_dir", "resume_only", "refresh", "discard_raw"}
    | {*ReadSettings.__struct_fields__, "patience", "retries", "timeout", "base_url"},
    "filter": set(FilterSettings.__struct_fields__),
    "dedup": set(DedupSettings.__struct_fields__),
    "tokenize": set(TokenizeSettings.__struct_fields__),
}


_LISTS = ("sources", "include", "exclude", "decontaminate", "block_urls", "python", "classifier", "set")
_RUN_FLAGS = ("dir", "workers", "executor", "ray_address", "lock")  # They say how to build, not what.


def _misplaced(key: str) -> str | None:
    if key in _RUN_FLAGS or key.startswith("slurm_"):
        return f"give it to `corpus build` as --{key.replace('_', '-')}"
    return next((f"it belongs under [{stage}]" for stage, keys in _KEYS.items() if key in keys), None)


def _table(name: str, table: object, keys: set[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{name} must be a table, headed [{name}]")
    values: dict[str, Any] = {}
    for typed, value in table.items():
        key = typed.replace("-", "_")
        if key not in keys:
            flags = [known.replace("_", "-") if "_" not in typed else known for known in keys]
            raise UsageError(f"[{name}] has no key {typed!r}; {_misplaced(key) or suggestion(typed, flags)}")
        if key in values:
            raise UsageError(f"[{name}] has {typed!r} twice, in two spellings; keep one")
        if key in _LISTS and isinstance(value, str):
            value = [value]
        values[key] = parse_size(value) if key in ("memory", "max_record_size") else value
    return values


def _convert(name: str, values: dict[str, Any], kind: type[S]) -> S:
    try:
        return msgspec.convert({key: values[key] for key in kind.__struct_fields__ if key in values}, kind)
    except msgspec.ValidationError as error:
        problem = re.sub(r"(.*) - at `\$\.(.*)`", r"\2: \1", str(error))
        quoted = re.search(r"Expected `(int|float|bool)( \| null)?`, got `str`", problem)
        fix = f"write {'true or false' if quoted[1] == 'bool' else 'a number'}, without quotes" if quoted else ""
        raise UsageError(f"[{name}] {problem}", fix) from None


def _beside(folder: Path, place: str) -> str:
    require(place.strip(), "a path is empty; fill it in, or take it out")
    return place if scheme_of(place) or place == "-" else os.path.join(folder, os.path.expanduser(place))


def _download(name: str, values: dict[str, Any], folder: Path) -> DownloadSettings:
    require(isinstance(values.get("no_dedup", False), bool), f"[{name}] no-dedup must be true or false, without quotes")
    download = _convert(name, values, DownloadSettings)
    return replace(
        download,
        sources=tuple(_beside(folder, source) for source in download.sources),
        cache_dir=download.cache_dir and _beside(folder, download.cache_dir),
        dedup=not values.get("no_dedup"),
        read=_convert(name, values, ReadSettings),
        network=_convert(name, values, Network),
    )


def _limit(rule: str, given: object) -> object:
    """In a table of `set`, false turns a rule off, and true turns it on with its usual limit."""
    if given is not True:
        return "off" if given is False else given
    require(rule != LANGUAGE_SCORE, f"the rule {rule} has no usual limit; give it a number from 0 to 1")
    usual = {each.name: each.limit for each in RULES} | LINE_RULES
    require(rule in usual, f"there is no rule {rule!r}; {suggestion(rule, usual)}")
    return usual[rule]


def _filter(name: str, table: object, folder: Path) -> FilterSettings:
    """`set` and `classifier` may be tables, and lists of words may be written as the flags take them."""
    for key, value in table.items() if isinstance(table, dict) and name == "filter" else ():
        is_subset = isinstance(value, dict) and key.replace("-", "_") not in _KEYS["filter"]
        require(not is_subset, f"[filter] has no key {key!r}; a subset's own steps go under [subsets.{key}.filter]")
    values = _table(name, table, _KEYS["filter"])
    for key, value in values.items():
        if key == "set" and isinstance(value, dict):
            values[key] = [f"{rule}={_limit(rule, limit)}" for rule, limit in value.items()]
        elif key == "classifier" and isinstance(value, dict):
            values[key] = [f"{column}={model}" for column, model in value.items()]
        elif key in ("language", "rules", "stop_words") and isinstance(value, str):
            values[key] = [value]
    settings = _convert(name, values, FilterSettings)
    models = settings.with_places(lambda place: absolute(place, folder))  # One that is no file is a Hub name.
    files = settings.with_places(lambda place: _beside(folder, place))
    return replace(models, block_urls=files.block_urls, python=files.python)


def _filters(common: object, subsets: dict[str, Any], folder: Path) -> Filters | None:
    filters = Filters(None if common is None else _filter("filter", common, folder))
    for name, table in subsets.items():
        if isinstance(table, dict) and "filter" in table:
            filters = filters.for_subset(name, _filter(f"subsets.{name}.filter", table.pop("filter"), folder))
    return filters if filters.each else None


def _subset(name: str, table: object, common: dict[str, Any], folder: Path) -> DownloadSettings:
    """The keys of [download], but for its sources, serve each subset that does not give its own."""
    heading = f"subsets.{name}"
    values = _table(heading, table, _KEYS["download"] - {"no_dedup", "discard_raw"})
    require(values.get("sources"), f'[{heading}] names no sources; add sources = ["urls.txt"]')
    check_subset_name(name)
    return _download(heading, common | values | {"subset": name}, folder)


def _parse(text: str, folder: Path) -> Recipe:
    given = tomllib.loads(text)
    subsets = given.pop("subsets", {})
    require(isinstance(subsets, dict), "each subset must be a table, headed like [subsets.web]")
    for name in given.keys() - _KEYS:
        fix = _misplaced(name.replace("-", "_")) or suggestion(name, [*_KEYS, "subsets"])
        raise UsageError(f"{name!r} is no table", fix)
    filters = _filters(given.get("filter"), subsets, folder)
    tables = {name: _table(name, given.get(name, {}), keys) for name, keys in _KEYS.items()}
    common = tables["download"]
    require(common.get("sources") or subsets, 'it names no sources; add sources = ["urls.txt"] under [download]')
    dedup, tokenize = (
        _convert("dedup", tables["dedup"], DedupSettings),
        _convert("tokenize", tables["tokenize"], TokenizeSettings),
    )
    return Recipe(
        _download("download", common, folder),
        replace(dedup, decontaminate=tuple(_beside(folder, path) for path in dedup.decontaminate)),
        replace(
            tokenize,
            tokenizer=absolute(tokenize.tokenizer, folder),
            chat_template=templates.absolute(tokenize.chat_template, folder),
        ),
        tuple(_subset(name, table, common, folder) for name, table in subsets.items()),
        filters,
    )


def read_recipe(path: str | os.PathLike[str]) -> Recipe:
    """Relative paths in a recipe lead from its own folder. What it leaves out has its default.

    Args:
        path: A TOML file, with a table for each stage and for each named subset.
    """
    path = user_path(path)
    if not path.is_file():
        raise UsageError(f"there is no recipe at {path}")
    if path.stat().st_size > 16 * MIB:
        raise UsageError(f"{path} is over 16 MiB, too large for a recipe; put long lists in a .txt file")
    try:
        return _parse(text := path.read_text("utf-8-sig"), path.resolve().parent)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:120]) if place else ""  # Shows a no-break space.
        raise UsageError(f"{path} is not valid TOML: {error}{line}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
