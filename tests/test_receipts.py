import json
import shutil

from msgspec import Struct

from corpus_cli.core.receipts import cached, read_receipt, write_receipt


class Made(Struct, frozen=True):
    count: int
    name: str = "a"


def test_no_flipped_bit_changes_what_a_receipt_says(tmp_path):
    write_receipt(path := tmp_path / "key.json", Made(1234, "b"))
    sound = path.read_bytes()
    for bit in range(8 * len(sound)):
        path.write_bytes((int.from_bytes(sound) ^ 1 << bit).to_bytes(len(sound)))
        assert read_receipt(path, Made) in (None, Made(1234, "b"))


def test_a_task_runs_again_unless_its_own_receipt_and_its_files_are_sound(tmp_path):
    def run(name, intact=True, vouched=None):
        return cached(tmp_path / name, Made, lambda: Made(7), lambda _: intact, vouched)

    assert [run("a"), run("a"), run("a", intact=False)] == [(Made(7), True), (Made(7), False), (Made(7), True)]
    shutil.copy(tmp_path / "a", tmp_path / "b")
    assert run("b")[1]
    (tmp_path / "old").write_text(json.dumps({"count": 8}))
    assert run("old", vouched=Made(8).__eq__) == (Made(8), False)
    assert run("old", vouched=Made(7).__eq__) == (Made(7), True)
