"""Judge documents with datatrove's four text filters, chained and set as for FineWeb."""

import time
from pathlib import Path

import harness
import orjson
from datatrove.data import Document
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
)

FILTERS = (
    GopherRepetitionFilter(),
    GopherQualityFilter(),
    C4QualityFilter(filter_no_terminal_punct=False),
    FineWebQualityFilter(),
)


def judge(name: str, text: str) -> dict[str, str]:
    """The reason for dropping the document, or its edited text."""
    document = Document(text, name)
    for step in FILTERS:
        if (verdict := step.filter(document)) is not True:
            return {"id": name, "reason": verdict[1]}
    return {"id": name, "text": document.text}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("documents", type=Path, help='a .jsonl file with "id" and "text"')
    parser.add_argument("verdicts", type=Path, help="where to write a line of JSON for each document")
    args = parser.parse_args()
    judge("", "Loading spaCy is not timed, since a sample would overstate it.")
    seconds = 0.0
    with args.documents.open("rb") as lines, args.verdicts.open("wb") as verdicts:
        for record in map(orjson.loads, lines):
            began = time.process_time()
            verdict = judge(record["id"], record["text"])
            seconds += time.process_time() - began
            verdicts.write(orjson.dumps(verdict) + b"\n")
    settings = "Gopher repetition, Gopher quality, C4 and FineWeb quality, without start-up, reading or writing"
    harness.report(["datatrove", "spacy"], settings, cpu=seconds)


if __name__ == "__main__":
    main()
