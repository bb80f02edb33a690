"""Why a server, the Hub, a proxy or a certificate says no, in words that hold no URL's secrets."""

import os
import re
from collections.abc import Iterator, Mapping

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net.urls import HIDDEN, public

MAX_REASON = 400  # Characters.
CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")  # The first that is set counts.
_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_PROXY = (
    "the proxy wants a login that it has not been given (HTTP 407)",
    "put it in HTTPS_PROXY and HTTP_PROXY, as http://USER:PASSWORD@HOST:PORT, or name this server in NO_PROXY",
)


class Refused(CorpusError):
    """The server said no, and would again."""


class Missing(Refused):
    """A store or a folder has no such file."""


class NoSuchEntry(Missing):
    """The repository on the Hub has no such file or folder."""


class Exhausted(CorpusError):
    """A server will give no more, as when the Hub's allowance is used up. It ends the command, not just one file."""


def ca_bundle() -> str | None:
    """The certificate authorities that the user has chosen, for data and tokenizers alike."""
    for variable in CA_VARIABLES:
        if path := os.environ.get(variable):
            if not os.path.exists(path):
                raise CorpusError(f"{variable} names {path}, which does not exist", "mend it or unset it")
            return path
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def obstacle(error: BaseException, ca_variable: str = CA_VARIABLES[0]) -> Refused | None:
    """A certificate or a proxy behind an HTTP library's error, which no retry would get past."""
    for cause in causes(error):
        if reason := getattr(cause, "verify_message", None):
            return Refused(
                f"the server's certificate is not trusted ({reason})",
                f"if a private authority signed it, set {ca_variable} to a PEM file that holds that authority too",
            )
        # The libraries give a refused CONNECT only as text.
        if re.match(r"(Tunnel connection failed: )?407\b", str(cause)):
            return Refused(*_PROXY)
    return None


def quoted(speaker: str, reason: str | None, authorization: str | None = None) -> str:
    """A server's own reason as one line of plain text, to follow a problem. It may echo a token or a signed URL."""
    if not reason:
        return ""
    if authorization:
        reason = reason.replace(authorization.rpartition(" ")[2], HIDDEN)
    reason = re.sub(r"https?://\S+", lambda url: public(url[0]), re.sub(r"\bhf_[A-Za-z0-9]{16,}", HIDDEN, reason))
    reason = " ".join("".join(char if char.isprintable() else " " for char in reason).split())
    return f' ({speaker} says: "{reason[:MAX_REASON]}")'


def hub_reason(headers: Mapping[str, str], authorization: str | None) -> str:
    return quoted("the Hub", headers.get("X-Error-Message"), authorization)


def known_refusal(status: int, code: str | None, reason: str, has_token: bool, from_hub: bool) -> CorpusError | None:
    """The error for an answer that explains itself. `code` is the Hub's X-Error-Code."""
    if status == 407:
        return Refused(*_PROXY)
    if status == 402 and from_hub:
        return Exhausted(
            f"the Hub's download allowance is used up, HTTP 402{reason}",
            f"raise it or wait for it to renew, or {_LOG_IN} for another account. Finished files are kept",
        )
    if code == "RepoNotFound":
        if not has_token:
            return Refused(f"the data set is private or does not exist{reason}", f"if private, {_LOG_IN}")
        if status == 401:
            return Refused(f"the Hub does not accept your token{reason}", "set HF_TOKEN anew, or run `hf auth login`")
        return Refused(f"the data set was not found, or your token may not see it{reason}", "check its name")
    if code == "GatedRepo":
        return Refused(f"the data set is gated{reason}", f"accept its terms on its Hub page, then {_LOG_IN}")
    if code == "RevisionNotFound":
        return Refused(f"the data set has no such revision{reason}", "check what follows the @")
    if code == "EntryNotFound":
        return NoSuchEntry(f"the data set has no such file or folder{reason}", "check the path")
    return None
