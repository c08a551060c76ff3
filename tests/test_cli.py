import io
import json
import subprocess
import sys

import pytest
import transformers
from tiny import build, save_with_tokenizer
from tiny_vision import phi3_v, picture, question, save, smolvlm

import lowbit
from lowbit.cli import main
from lowbit.cli.loading import load_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_with_tokenizer(build(), tmp_path_factory.mktemp("model")))


def typed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def answer(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = lowbit.transformers.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(
        model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )


def test_generate_prints_the_text_and_then_speeds(folder, capsys, monkeypatch):
    assert main(["generate", folder, "w5 w6", "--max-new-tokens", "6"]) == 0
    output = capsys.readouterr()
    assert output.out == answer(folder, [{"role": "user", "content": "w5 w6"}]) + "\n"
    assert "6 new at" in output.err.splitlines()[-1]
    typed(monkeypatch, b"\xef\xbb\xbfw5 w6\r\n")
    main(["generate", folder, "-", "--max-new-tokens", "6"])
    assert capsys.readouterr().out == output.out


def test_chat_remembers_until_cleared(folder, capsys, monkeypatch):
    typed(monkeypatch, b"w5 w6\n\nw7\n" + b"w8 " * 800 + b"\n/clear\nw5 w6\n/exit\nw9\n")
    assert main(["chat", folder, "--max-new-tokens", "6"]) == 0
    output = capsys.readouterr()
    first, second, third = output.out.splitlines()
    history = [
        {"role": "user", "content": "w5 w6"},
        {"role": "assistant", "content": first},
        {"role": "user", "content": "w7"},
    ]
    assert second == answer(folder, history) and third == first
    assert "context is 700" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["w5", "--low-bit", "int9"], "Unknown low-bit format"),
        (["w5", "--device", "tpu"], "Those present are: cpu"),
        ([" "], "empty"),
        (["w5", "--image", "absent.png"], "Cannot read the image absent.png: No such file"),
        (["w5", "--image", __file__], "not an image"),
        (["w5 " * 800], "context is 700"),
    ],
)
def test_a_user_s_error_is_one_line(folder, capsys, arguments, message):
    assert main(["generate", folder, *arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("build", [phi3_v, smolvlm])
def test_generate_shows_the_model_its_images(build, folder, tmp_path, capsys):
    if build is smolvlm and getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("this version of transformers opens SmolVLM's processor only with torchvision")
    vision, pictures = save(*build(), tmp_path), [picture(60, 40), picture(30, 50, seed=1)]
    options = ["w5", "--max-new-tokens", "6"]
    for index, image in enumerate(pictures):
        image.save(tmp_path / f"{index}.png")
        options += ["--image", str(tmp_path / f"{index}.png")]
    assert main(["generate", vision, *options]) == 0
    model = lowbit.transformers.AutoModelForImageTextToText.from_pretrained(vision, load_in_4bit=True)
    processor = transformers.AutoProcessor.from_pretrained(vision)

    (ids,) = model.generate(**question(processor, pictures), max_new_tokens=6)
    expected = processor.decode(ids[-6:], skip_special_tokens=True) + "\n"
    assert capsys.readouterr().out == expected
    assert main(["generate", vision, *options[:3]]) == 0 and capsys.readouterr().out != expected
    assert main(["generate", folder, *options]) == 1 and "takes no images" in capsys.readouterr().err


@pytest.mark.parametrize("weights", [[], ["--random-weights"]])
def test_bench_gives_json(folder, capsys, weights):
    assert (
        main(["bench", folder, "--json", "--rounds", "1", "--prompt-tokens", "20", "--new-tokens", "3", *weights]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["fast_path"] and result["prompt_tokens"] == 20
    assert result["decode_tokens_per_second"] > 0 and result["memory_bytes_per_second"] > 0


def test_the_cache_s_bits_reach_the_model(folder):
    arguments = lowbit.cli._parser().parse_args(["chat", folder, "--kv-cache-bits", "8"])
    assert load_model(arguments).config.lowbit_kv_cache_bits == 8


def test_latency_prints_what_it_returns(capsys):
    milliseconds = lowbit.bench.latency(lowbit.optimize_model(build()), None, "cpu", 2, 8, 4, 2)
    assert capsys.readouterr().out == f"Average latency per token: {milliseconds} ms\n"


def test_doctor(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    monkeypatch.setenv("LOWBIT_ISA", "vax")
    assert main(["doctor"]) == 1
    assert "LOWBIT_ISA is 'vax'" in capsys.readouterr().out


def test_help_does_not_import_torch():
    check = "import sys, lowbit.cli; lowbit.cli._parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_converted_folder_answers_the_same(folder, tmp_path, capsys):
    assert main(["convert", folder, str(tmp_path), "--low-bit", "sym_int4"]) == 0
    capsys.readouterr()
    assert main(["generate", str(tmp_path), "w5 w6", "--max-new-tokens", "6"]) == 0
    assert capsys.readouterr().out == answer(folder, [{"role": "user", "content": "w5 w6"}]) + "\n"


def test_eval_ranks_the_formats_however_the_text_was_saved(folder, tmp_path, capsys):
    lines, tables = [" ".join(f"w{(row * word) % 200}" for word in range(30)) for row in range(1, 9)], []
    for encoding, ending in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        (tmp_path / "text").write_bytes(ending.join(lines).encode(encoding))
        options = ["--text", str(tmp_path / "text"), "--window", "64", "--plot", str(tmp_path / "plot.png")]
        assert main(["eval", folder, "--low-bit", "sym_int8,sym_int4", *options]) == 0
        tables.append(capsys.readouterr().out)
    exact, fine, coarse = (float(row.split("|")[4]) for row in tables[0].splitlines()[2:])
    assert exact == 0 < fine < coarse and tables[0] == tables[1]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
