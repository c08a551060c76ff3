"""`lowbit batch` on one machine."""

import json
import subprocess
import sys

import pytest
import transformers
from filelock import FileLock
from served import save_byte_model, wait_until

import lowbit
from lowbit.cli import main

PROMPTS = [json.dumps({"prompt": f"Prompt №{number}"}, ensure_ascii=False) for number in range(5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def batch(folder, tmp_path):
    def run(lines, *options, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        files = [str(tmp_path / name) for name in ("in.jsonl", output)]
        return main(["batch", folder, *files, "--max-new-tokens", "12", *options])

    return run


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_each_form_of_line_is_answered_as_by_generate(batch, folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = lowbit.transformers.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    ids = tokenizer("system: Be brief</s>user: Hi</s>assistant: ", return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    wrapped = {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": chat | {"model": "any"}}
    lines = ["Hi", {"prompt": "Hi", "id": 7, "label": "greeting"}, chat, wrapped]
    assert batch(list(map(json.dumps, lines)), "--system", "Be brief") == 0
    found = rows(tmp_path / "out.jsonl")
    assert [(row["line"], row["text"]) for row in found] == [(number, expected) for number in (1, 2, 3, 4)]
    assert (found[1]["id"], found[1]["extra"], found[3]["custom_id"]) == (7, {"label": "greeting"}, "c")
    assert batch([json.dumps(tokenizer.decode(ids[0]))], "--raw", output="raw.jsonl") == 0
    assert rows(tmp_path / "raw.jsonl")[0]["text"] == expected


def test_an_answer_ends_with_the_context(batch, tmp_path):
    assert batch([json.dumps("a" * 695)], "--raw") == 0
    assert rows(tmp_path / "out.jsonl")[0]["response"]["usage"]["total_tokens"] == 700


def test_a_file_from_windows_gives_the_same_answers(batch, tmp_path):
    assert batch(PROMPTS) == batch(("\r\n\r\n".join(PROMPTS) + " \r\n").encode("utf-8-sig"), output="other.jsonl") == 0
    clean, other = (rows(tmp_path / name) for name in ("out.jsonl", "other.jsonl"))
    assert [row["text"] for row in clean] == [row["text"] for row in other]
    assert [row["line"] for row in other] == [1, 3, 5, 7, 9]


def test_bad_lines_are_reported_by_number_and_retried_once_mended(batch, tmp_path, capsys):
    lines = [
        b'"a"',
        b'{"prompt": ',
        b'"\xff"',
        b'{"text": "a"}',
        b'{"prompt": "a", "n": 0}',
        b'"%b"' % (b"a" * 800),
        b'"b"',
    ]
    assert batch(b"\n".join(lines)) == 1
    report, before = capsys.readouterr().err, rows(tmp_path / "out.jsonl")
    for number, cause in enumerate(
        ["This is not JSON", "This is not JSON in UTF-8", "A line needs", "n:", "The prompt has"], 2
    ):
        assert f"in.jsonl, line {number}: {cause}" in report
    assert ["error" in row for row in before] == [False, *[True] * 5, False]
    assert batch(b"\n".join([lines[0], *[b'"c"'] * 5, lines[-1]])) == 0
    after = rows(tmp_path / "out.jsonl")
    assert all("text" in row for row in after) and after[::6] == before[::6]


def test_a_killed_run_resumes_with_no_row_lost_or_doubled(batch, folder, tmp_path):
    lines, output = [json.dumps(f"Prompt {number}") for number in range(400)], tmp_path / "out.jsonl"
    assert batch(lines, output="whole.jsonl") == 0
    command = [sys.executable, "-m", "lowbit", "batch", folder, tmp_path / "in.jsonl", output, "--threads", "1"]
    with subprocess.Popen([*command, "--max-new-tokens", "12", "--max-running", "1"]) as process:
        try:
            wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > 10)
        finally:
            process.kill()
    output.write_bytes(output.read_bytes()[:-20])  # as if it died in the middle of a write
    kept = [json.loads(line) for line in output.read_bytes().splitlines()[:-1]]
    assert len(kept) < len(lines) and batch(lines) == 0
    assert [(row["line"], row["text"]) for row in rows(output)] == [
        (row["line"], row["text"]) for row in rows(tmp_path / "whole.jsonl")
    ]
    assert all(row in rows(output) for row in kept)
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "whole.jsonl"}


def test_an_output_that_is_not_this_run_s_is_left_alone(batch, tmp_path, capsys):
    assert batch(PROMPTS) == 0
    before = (tmp_path / "out.jsonl").read_bytes()
    assert batch(PROMPTS[::-1]) == 1 and "answers another input: line 1" in capsys.readouterr().err
    with FileLock(tmp_path / "out.jsonl.lock"):
        assert batch(PROMPTS) == 1 and "Another run" in capsys.readouterr().err
    assert batch(PROMPTS[:1], output="in.jsonl") == 1 and "no result of lowbit batch" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == before and (tmp_path / "in.jsonl").read_text() == PROMPTS[0]
