"""FineWeb's pipeline in datatrove, from a WARC file to filtered text, less its URL and language filters."""

import os
from pathlib import Path

import harness
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.extractors.base import BaseExtractor
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import WarcReader
from datatrove.pipeline.writers import JsonlWriter
from filter_datatrove import FILTERS, judge
from resiliparse.extract.html2text import extract_plain_text

TIMEOUT = 60  # Seconds. A page that datatrove gave up on would make it look faster.


class Resiliparse(BaseExtractor):
    def __init__(self) -> None:
        super().__init__(TIMEOUT)

    def extract(self, text: str) -> str:
        return extract_plain_text(text, main_content=True, alt_texts=False, list_bullets=False, comments=False)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("extractor", choices=["trafilatura", "resiliparse"])
    parser.add_argument("warc", type=Path)
    args = parser.parse_args()
    extractor = (
        Resiliparse() if args.extractor == "resiliparse" else Trafilatura(favour_precision=True, timeout=TIMEOUT)
    )
    reader = WarcReader(str(args.warc.parent), glob_pattern=args.warc.name)
    steps = [reader, extractor, *FILTERS, PIIFormatter(), JsonlWriter(str(args.work))]
    judge("", "Loading spaCy and the extractor is not timed, since a sample would overstate it.")
    extractor.extract("<p>Warm</p>")
    began, documents = sum(os.times()[:4]), None
    for step in steps:
        documents = step(documents)
    kept = sum(1 for _ in documents)
    settings = f"{args.extractor}, FineWeb's text filters and PII, without start-up; it keeps {kept}"
    harness.report(["datatrove", args.extractor], settings, cpu=sum(os.times()[:4]) - began)


if __name__ == "__main__":
    main()
