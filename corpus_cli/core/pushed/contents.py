"""What a pushed workspace holds: all that training and the ledger need, and no text. The paths are the workspace's."""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from corpus_cli.core import overrides
from corpus_cli.core.chain import STAGES, Chain
from corpus_cli.core.errors import CorpusError, some
from corpus_cli.core.files import sha256_of
from corpus_cli.core.manifest import FilterManifest, Manifest, RawShard, Stored, TokenFile, TokenizeManifest, Vocabulary
from corpus_cli.core.shards import shards_after
from corpus_cli.core.vocabulary import BYTES, copy_path

File = Stored | Vocabulary | tuple[TokenFile, Vocabulary]
MANIFEST = "manifests/tokenize.json"  # It is written last, and names everything else.
UNFINISHED = "manifests/push.unfinished"  # It stands there until the first push has finished.
MEASURES = "manifests/measures.json"  # Where no filter has run: the columns that `corpus stats` stored.
# The JSON files that lead up to the last manifest.
EARLIER = tuple(f"manifests/{name}.json" for name in (*(kind.stage for kind in STAGES[:-1]), *overrides.KINDS))
_NAME = r"[\w~][\w.~-]{0,250}"
_PLAIN = re.compile(rf"{_NAME}(/{_NAME})+", re.ASCII)
_TOKENS = re.compile(rf"tokens/{_NAME}\.h5", re.ASCII)
# The other files that travel. It is a list of what may go, so that no text does that a later stage comes to store.
_TABLES = rf"manifests/{_NAME}\.csv", rf"filter/measures/{_NAME}\.parquet", r"dedup/cuts\.bin"
_NO_TEXT = re.compile("|".join([*_TABLES, r"tokens/chat-template-\w+\.json"]), re.ASCII)


class MeasureList(Struct, frozen=True):
    """No manifest names these files, and a server cannot be listed."""

    version: int
    download: str  # The hash of its manifest.
    files: list[Stored]


def plain_measures(chain: Chain) -> MeasureList | None:
    """Those that `where=` reads of an unfiltered workspace, if it has any."""
    if chain.last(FilterManifest) or not (chain.root / "filter/measures").is_dir() or not chain.last(STAGES[0]):
        return None
    from corpus_cli.core.query.measures import measures_receipt  # It imports pyarrow.

    download, files = chain.held(STAGES[0]), {}
    for shard in shards_after(chain, [download], overridden=False):
        receipt = measures_receipt(shard)
        for path in (receipt.with_suffix(".parquet"), receipt):
            files[str(path.relative_to(chain.root))] = sha256_of(path)
    return MeasureList(1, download.sha256, [Stored(path, sha256) for path, sha256 in files.items() if sha256])


def is_measures(path: str) -> bool:
    return bool(re.fullmatch(r"filter/measures/[0-9a-f]{24}\.(json|parquet)", path))


def version_path(sha256: str) -> str:
    """Where a copy of the last manifest stays when a later push has replaced it."""
    return f"manifests/tokenize-{sha256[:16]}.json"


def path_of(file: File | RawShard) -> str:
    if isinstance(file, Vocabulary):
        return str(copy_path(Path("tokens"), file))
    return file[0].path if isinstance(file, tuple) else file.path


def files_of(manifests: Iterable[Manifest]) -> list[File]:
    found: dict[str, File] = {}
    for file in (file for manifest in manifests for file in manifest.vouched()):
        is_text = isinstance(file, Stored) and not _NO_TEXT.fullmatch(file.path)
        is_built_in = isinstance(file, Vocabulary) and file.sha256 == BYTES
        if not (isinstance(file, RawShard) or is_text or is_built_in):
            found.setdefault(path_of(file), file)
    return list(found.values())


def is_shared(file: File) -> bool:
    """Whether other data sets have a file of its name. The rest are named by their content or their inputs."""
    return path_of(file).startswith(("manifests/", "dedup/"))


def is_optional(file: File) -> bool:
    """A copy of only `manifests/` and `tokens/` is a workspace too. It serves all but `where=`."""
    return not path_of(file).startswith(("manifests/", "tokens/"))


def held(chain: Chain) -> list[File]:
    """The files that this workspace must have, apart from its text. It may have the last manifest and no other."""
    last = chain.held(TokenizeManifest)
    if not chain.path(STAGES[0]).exists():
        return [file for file in files_of([last]) if not is_shared(file)]
    chain.require(TokenizeManifest)
    files = files_of(chain.current())
    if chain.has_tokens_alone:
        return [file for file in files if not is_optional(file) or (chain.root / path_of(file)).parent.is_dir()]
    return files


def check_paths(manifest: Manifest, name: str) -> None:
    """Refuse a manifest that names a file anywhere but where its stage keeps them. Its own hash proves no honesty."""
    for file in manifest.vouched():
        if not (_TOKENS if isinstance(file, tuple) else _PLAIN).fullmatch(path := path_of(file)):
            problem = f"it names the file {path[:300]!r}, which is no place for one in a workspace"
            raise CorpusError(problem, "corpus did not write it, so do not use it", file=name)


def _content(file: TokenFile) -> tuple[str, str, str]:
    return file.sha256, file.index_sha256, file.layout.sha256


def clash(paths: list[str], where: object) -> CorpusError:
    return CorpusError(
        f"{where} holds other bytes under the name of {some(paths)}, which a run may be reading",
        "choose a new place, or delete that one if nothing reads it",
    )


def refuse_clashes(old: TokenizeManifest, new: TokenizeManifest, where: object) -> None:
    """A token file is named by its inputs, so only another release of a library gives it other bytes."""
    taken = {file.path: _content(file) for shard in old.shards for file in shard.files}
    files = (file for shard in new.shards for file in shard.files)
    if paths := [file.path for file in files if taken.get(file.path, _content(file)) != _content(file)]:
        raise clash(paths, where)
