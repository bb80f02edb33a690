"""The URL of a pushed workspace, and its files as sources."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import atomic_path, user_path
from corpus_cli.core.net import hub
from corpus_cli.core.net.fetch import fetch
from corpus_cli.core.net.ranges import open_range
from corpus_cli.core.net.refusals import Missing
from corpus_cli.core.net.remote import SourceFile
from corpus_cli.core.net.retry import retry
from corpus_cli.core.net.urls import STORES, is_http, public, scheme_of
from corpus_cli.core.settings import MIB, Network
from corpus_cli.core.tasks import advance

MAX_MANIFEST_BYTES = 1024 * MIB
_FORMS = "write s3://BUCKET/PATH, gs://BUCKET/PATH, hf://datasets/ORG/NAME, file:///PATH, or to read, https://HOST/PATH"


def _normal(url: str) -> str:
    """With no last slash. A folder of this machine is an absolute path, and the Hub has one spelling."""
    scheme, rest = scheme_of(url), url.partition("://")[2].rstrip("/")
    if not scheme and url and not re.match(r"\w\w+:", url):
        return str(user_path(url).resolve())
    if scheme == "file" and rest.startswith(("/", "localhost/")):
        return str(Path(unquote(rest.removeprefix("localhost"))).resolve())
    if is_http(url) and re.search("[?#]", rest):
        raise UsageError(f"{public(url)} has a query, and a workspace is many files", "give the URL of its folder")
    if scheme in STORES and "@" in rest.partition("/")[0]:
        raise UsageError(
            f"{scheme}:// takes no keys in the URL", f"write {public(url)}, and set them in the environment"
        )
    if scheme == "hf" and re.fullmatch(r"(datasets/)?\w[\w.-]*/\w[^*?\[]*", rest):
        hub.parse(normal := f"hf://datasets/{rest.removeprefix('datasets/')}")
        return normal
    if (is_http(url) and rest) or (scheme in STORES and re.fullmatch(r"\w[^*?\[#]*", rest)):
        return f"{scheme}://{rest}"
    raise UsageError(f"{public(url)} is no place for a workspace", _FORMS)


@dataclass(frozen=True, repr=False)
class Place:
    """`url` may hold a password: show `shown`."""

    url: str
    network: Network

    @staticmethod
    def of(url: str, network: Network) -> "Place":
        return Place(_normal(url), network)

    @property
    def scheme(self) -> str:
        """It is empty for a folder of this machine."""
        return scheme_of(self.url)

    @property
    def shown(self) -> str:
        return public(self.url)

    def url_of(self, path: str) -> str:
        return f"{self.url}/{quote(path) if is_http(self.url) else path}"

    def read(self, path: str, start: bytes = b"", most: int = MAX_MANIFEST_BYTES) -> bytes | None:
        """A small file, or None if it does not begin with `start`: some servers answer every path with a page."""

        def attempt() -> bytes | None:
            data = bytearray()
            with open_range(SourceFile(self.url_of(path)), self.network) as reply:
                for chunk in reply.chunks:
                    data += chunk
                    if not start.startswith(data[: len(start)]):
                        return None
                    if len(data) > most:
                        raise CorpusError(f"it has more than {most:,} bytes, which no workspace's does")
            return bytes(data) if data.startswith(start) else None

        try:
            if self.scheme:
                return retry(attempt, self.network)
            return Path(self.url, path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise Missing("there is no such file", file=self.url_of(path)) from None
        except CorpusError as error:
            raise error.about(public(self.url_of(path))) from None

    def fetch(self, path: str, size: int | None, destination: Path) -> None:
        """A whole file. One that was begun goes on from its checkpoint."""
        try:
            if self.scheme:
                fetch(SourceFile(self.url_of(path), size), destination, self.network)
            elif not Path(self.url, path).is_file():
                raise Missing("there is no such file", "push the workspace again")
            else:
                with atomic_path(destination) as scratch:
                    advance(Path(shutil.copyfile(Path(self.url, path), scratch)).stat().st_size)
        except CorpusError as error:
            raise error.about(public(self.url_of(path))) from None
