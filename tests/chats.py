"""Conversations, and chat templates in the styles of well-known models."""

import json
import random
from itertools import groupby, pairwise

import h5py
import numpy as np

from corpus_cli import DownloadSettings, ReadSettings, Workspace, download
from tests.support import prose


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def conversations(seed, count, oddities=()):
    """Of 1 to 3 exchanges. Some have a system message or end with a question, and some contents have an oddity."""
    rng, texts = random.Random(seed), iter(prose(seed, 8 * count, (3, 25)))

    def content():
        text, oddity = next(texts), rng.choice(oddities) if oddities and rng.random() < 0.5 else ""
        at = rng.choice([0, len(text), rng.randrange(len(text))])
        return text[:at] + oddity + text[at:]

    return [
        [{"role": "system", "content": content()}] * (rng.random() < 0.3)
        + turns(*(content() for _ in range(rng.choice([2, 2, 3, 4, 6]))))
        for _ in range(count)
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def downloaded(folder, *paths, field="messages", dedup=False, **read):
    workspace = Workspace(folder / "data")
    download(workspace, DownloadSettings(tuple(map(str, paths)), ReadSettings(field, **read), dedup=dedup))
    return workspace


def of_messages(folder, chats, **options):
    return downloaded(folder, write_records(folder / "chat.jsonl", [{"messages": chat} for chat in chats]), **options)


CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
INST = """\
{%- set opening = namespace(text='') %}
{%- for m in messages %}
  {%- if m['role'] == 'system' %}{% set opening.text = '<<SYS>>\\n' ~ m['content'] ~ '\\n<</SYS>>\\n\\n' %}
  {%- elif m['role'] == 'user' %}
    {{- bos_token + '[INST] ' + (opening.text + m['content']).strip() + ' [/INST]' }}{% set opening.text = '' %}
  {%- elif m['role'] == 'assistant' %}{{ ' ' + m['content'].strip() + ' ' + eos_token }}
  {%- else %}{{ raise_exception('Only system, user and assistant may speak') }}
  {%- endif %}
{%- endfor %}"""
HEADERS = """\
{{- bos_token }}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '<|endoftext|>\\n\\n' }}{{ m.content | trim }}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant<|endoftext|>\\n\\n' }}{% endif %}"""
BLOCKS = """\
{% for m in messages %}
### {{ m.role | title }}:
{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}
{% else %}{{ m.content }}{% endif %}

{% endfor %}"""
# It writes tools and their calls, and keeps the reasoning of the last answer alone.
AGENT = """\
{%- if tools %}{{ '<|im_start|>system\\n' ~ tools | map('tojson') | join('\\n') ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' }}
  {%- if m.role == 'assistant' and loop.last %}{{ '<think>' ~ m.reasoning_content ~ '</think>' }}{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def stored_chats(workspace, split="train"):
    """Each document's ids, and the ids of each stretch that is trained, read with json and h5py alone."""
    documents = []
    for shard in json.loads((workspace.root / "manifests/tokenize.json").read_text())["shards"]:
        with h5py.File(workspace.root / shard[split]["path"]) as file:
            ids, offsets = file["tokens"][:].tolist(), file["offsets"][:].tolist()
            trained = np.ones(len(ids), bool)
            for start, stop in file["mask"][:].reshape(-1, 2) if "mask" in file else ():
                trained[start:stop] = False
        for start, stop in pairwise(offsets):
            runs = groupby(range(start, stop), trained.__getitem__)
            documents.append((ids[start:stop], [[ids[i] for i in run] for is_trained, run in runs if is_trained]))
    return documents
