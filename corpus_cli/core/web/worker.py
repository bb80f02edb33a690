"""The process that extracts main text, so that a page which crashes a native library takes nothing else with it.

It is run as a script, and imports nothing of corpus. It answers each pickled (HTML, charset, count of tags) with the
text, or with None for a page past the limits. These never look at a clock, so every machine agrees.
"""

import os
import pickle
import re
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

MAX_TAGS = 100_000
MAX_ATTRIBUTES = 10_000  # Of one tag. The parser compares each with all before it.
MAX_DEPTH = 512  # The extractor's time grows with the square of the depth.
MIN_TAGS_TO_NEST = 10_000  # A page with fewer takes seconds at worst, and is spared the look.
MAX_MEMORY = 2 << 30  # Misnested tags are cloned, so a small page can make a huge tree.

_TOO_DEEP = ">".join("*" * (MAX_DEPTH + 1))
_ATTRIBUTE = r"""[\s/]*+[^\s/>][^\s/>=]*+(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s>]*+))?+"""
_CROWDED_TAG = re.compile(rf"<[a-zA-Z][^\s/>]*+(?:{_ATTRIBUTE}){{{MAX_ATTRIBUTES + 1}}}")


def _has_crowded_tag(html: str) -> bool:
    """An attribute takes two characters at least, so only a long stretch without a `<` need be looked at."""
    steps = range(MAX_ATTRIBUTES, len(html), MAX_ATTRIBUTES)
    starts = {html.rfind("<", 0, at) for at in steps if html.find("<", at - MAX_ATTRIBUTES, at) < 0}
    return any(_CROWDED_TAG.match(html, at) and not _is_in_script(html, at) for at in starts if at >= 0)


def _is_in_script(html: str, at: int) -> bool:
    return html.rfind("<script", 0, at) > html.rfind("</script", 0, at)


def main_text_by(name: str) -> Callable[[str, Any], str | None]:
    """A function of the HTML and of its tree."""
    if name == "trafilatura":
        from trafilatura import extract

        # FineWeb's settings, less `deduplicate`, whose cache makes a page's text depend on the pages before it.
        return lambda html, _: extract(html, favor_precision=True, include_comments=False, deduplicate=False)
    from resiliparse.extract.html2text import extract_plain_text

    return lambda _, tree: extract_plain_text(
        tree, main_content=True, alt_texts=False, list_bullets=False, comments=False
    )


def extractor(name: str) -> Callable[[bytes, str, int], str | None]:
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5
    from resiliparse.parse.html import HTMLTree

    main_text = main_text_by(name)

    def charsets(data: bytes, declared: str) -> Iterator[str | None]:
        yield map_encoding_to_html5(declared, fallback_utf8=False)
        yield detect_encoding(data, from_html_meta=True)

    def extract(data: bytes, charset: str, tags: int) -> str | None:
        if tags > MAX_TAGS:
            return None
        # UTF-8 comes first: labels and guesses are often wrong, and text in another charset is seldom valid UTF-8.
        html = bytes_to_str(data, "utf-8", "replace", filter(None, charsets(data, charset)))
        if _has_crowded_tag(html):
            return None
        tree: Any = HTMLTree.parse(html)
        if tags > MIN_TAGS_TO_NEST and tree.document.query_selector(_TOO_DEEP) is not None:
            return None
        return main_text(html, tree) or ""

    return extract


def serve(name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for an answer.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        limits = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_AS, (min([MAX_MEMORY, *limits]),) * 2)
    extract = extractor(name)
    pages = os.fdopen(0, "rb")
    while pages.peek(1):
        pickle.dump(extract(*pickle.load(pages)), answers)
        answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
