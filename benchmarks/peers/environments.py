"""A virtual environment for each peer, because their requirements conflict with each other's and with ours.

python -m benchmarks.peers.environments [NAME ...]
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / "build" / "peers"

TORCH = "torch==2.13.0"
NUMPY = "numpy==2.4.6"
READING = "orjson==3.13.0 zstandard==0.26.0"
# datatrove and transformers call methods that tokenizers 1.0 does not have.
OLD_TOKENIZERS = "tokenizers==0.23.3"
TOKENIZERS = "tokenizers==1.0.1"
TRANSFORMERS = f"transformers==5.27.1 {OLD_TOKENIZERS}"
DATASETS = "datasets==5.2.0"
WEB = "warcio==1.8.2 faust-cchardet python-magic lxml_html_clean resiliparse==2.1.0"  # python-magic needs libmagic.
# litdata requires torchvision, which text does not need and which does not import beside a CPU build of torch.
LITDATA = (
    f"{NUMPY} boto3==1.45.8 lightning-utilities==0.15.3 obstore==0.12.1 requests==2.34.2 tifffile==2026.3.3",
    "--no-deps litdata==0.2.76",
)

# Each string is one `pip install`. torch goes first, so that no other package chooses its build.
INSTALLS: dict[str, tuple[str, ...]] = {
    # pyarrow 27's JSON reader refuses the longest documents of the benchmark corpus.
    "datasets": (f"{DATASETS} pyarrow==26.0.1 {TOKENIZERS} {NUMPY} {READING}",),
    "datasketch": (f"datasketch==2.0.0 xxhash==4.1.0 {NUMPY} {READING}",),
    "datatrove": (f"datatrove[processing]==0.10.1 spacy==3.8.21 xxhash==3.8.2 {OLD_TOKENIZERS} {NUMPY} {READING}", WEB),
    "litdata": (TORCH, *LITDATA),
    "rensa": (f"rensa==0.5.0 {READING}",),
    "zephon": (TORCH, f"zephon==0.2.0 {TRANSFORMERS} {NUMPY}"),
    "zephon-tuned": (TORCH, f"zephon==0.2.0 {TOKENIZERS}", *LITDATA),
    "readers": (
        TORCH,
        f"megatron-core==0.16.1 duckdb==2.0.1 pandas==3.1.2 accelerate==1.16.0 {DATASETS} {TRANSFORMERS} {NUMPY}",
    ),
}


def python_of(name: str) -> Path:
    """The interpreter of the named environment, which is built if it is missing, unfinished or out of date."""
    if name not in INSTALLS:
        raise SystemExit(f"there is no peer environment {name!r}; choose from {', '.join(INSTALLS)}")
    folder = ROOT / name
    python = folder / "bin" / "python"
    receipt, wanted = folder / "installed.txt", "\n".join(INSTALLS[name])
    if python.exists() and receipt.exists() and receipt.read_text() == wanted:
        return python

    print(f"installing {name} in {folder}", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    for arguments in INSTALLS[name]:
        pip = subprocess.run([python, "-m", "pip", "install", *arguments.split()], capture_output=True, text=True)
        if pip.returncode:
            raise SystemExit(f"cannot install {arguments} for {name}:\n{pip.stderr}")
    receipt.write_text(wanted)
    return python


if __name__ == "__main__":
    for environment in sys.argv[1:] or INSTALLS:
        print(python_of(environment))
