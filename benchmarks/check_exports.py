"""Have megatron-core and `datasets` read the exports back, and compare what they see with the sample itself.

python -m benchmarks.check_exports
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers.environments import python_of
from corpus_cli.core.settings import DownloadSettings, TokenizeSettings
from corpus_cli.core.vocabulary import copy_path
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.build import Recipe, build
from corpus_cli.stages.export import export

SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "sample"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
# Runs among the peers, where corpus is not installed. The ids to expect come from that environment's tokenizers.
READ_BACK = """
import json, sys
from pathlib import Path
from datasets import load_dataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from tokenizers import Tokenizer

for out in map(Path, sys.argv[1:]):
    job = json.loads((out / "expected.json").read_text())
    rows = load_dataset(str(out / "parquet"), split="train", cache_dir=str(out / "cache")).to_list()
    assert rows == job["records"], "datasets reads other records"
    print(f"{out.name}: datasets reads {len(rows)} equal records")

    tokenizer = Tokenizer.from_file(job["tokenizer"])
    waiting = [tokenizer.encode(row["text"], add_special_tokens=False).ids + [job["eos"]] for row in job["records"]]
    for split in ("validation", "train"):
        data = IndexedDataset(str(out / "megatron" / split))
        documents = [data[i].tolist() for i in range(len(data))]
        assert documents == [ids for ids in waiting if ids in documents], f"megatron-core reads other ids from {split}"
        assert data.document_indices.tolist() == list(range(len(data) + 1))
        waiting = [ids for ids in waiting if ids not in documents]
        print(f"{out.name}: megatron-core reads {len(data)} equal {data[0].dtype} documents from {split}")
    assert not waiting, "the Megatron export lacks documents"
"""


def kept_records(workspace: Workspace) -> list[dict]:
    gone = {row.partition(",")[0] for row in (workspace.manifests / "tombstones.csv").read_text().splitlines()}
    records = {
        f"{path.name}:{number}": json.loads(line)
        for path in sorted(SAMPLE.glob("*.jsonl"))
        for number, line in enumerate(path.read_bytes().splitlines(), 1)
    }
    return [record for name, record in records.items() if name not in gone and record["text"].strip()]


def export_sample(out: Path, settings: TokenizeSettings) -> Path:
    """Export the sample in both formats, and return its tokenizer.json."""
    workspace = Workspace(out / "data")
    built = build(workspace, Recipe(DownloadSettings((str(SAMPLE / "urls.txt"),)), tokenize=settings))
    for format in ("parquet", "megatron"):
        export(workspace, format, out / format)
    vocabulary = built.manifest.vocabulary
    tokenizer = copy_path(workspace.tokens, vocabulary)
    expected = {"records": kept_records(workspace), "tokenizer": str(tokenizer), "eos": vocabulary.eos_id}
    (out / "expected.json").write_text(json.dumps(expected))
    return tokenizer


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        narrow, wide, shifted = (Path(scratch, name) for name in ("16-bit", "32-bit", "tokenizer.json"))
        spec = json.loads(export_sample(narrow, TokenizeSettings(validation_fraction=0.3)).read_bytes())

        # GPT-2 with 30,000 unused tokens in front, so that some of the sample's ids need 32 bits.
        unused = {f"<unused {i}>": i for i in range(30_000)}
        spec["model"]["vocab"] = unused | {token: i + len(unused) for token, i in spec["model"]["vocab"].items()}
        spec["added_tokens"] = [token | {"id": token["id"] + len(unused)} for token in spec["added_tokens"]]
        shifted.write_text(json.dumps(spec))
        export_sample(wide, TokenizeSettings(str(shifted), "<|endoftext|>", validation_fraction=0.3))

        command = [python_of("readers"), "-W", "ignore", "-c", READ_BACK, narrow, wide]
        sys.exit(subprocess.run(command, env=os.environ | OFFLINE, cwd=scratch).returncode)


if __name__ == "__main__":
    main()
