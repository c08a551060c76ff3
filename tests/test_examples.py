import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny import build, save_with_tokenizer
from tiny_vision import phi3_v, picture, save

import lowbit


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Gives the script's last line of output, and the report on its model."""

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--model", str(tmp_path), *map(str, arguments)])
        names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))
        return capsys.readouterr().out.splitlines()[-1], lowbit.report(names["model"])

    return run_example


def test_gptj_throughput(run, tmp_path):
    build("gptj", rotary_dim=8).save_pretrained(tmp_path)
    line, report = run("gptj_throughput.py", "--shape", 2, 9)
    assert float(line.removesuffix(" sequences/s")) > 0 and set(report.layers.values()) == {"bf16"}


def test_deepseek_moe(run, tmp_path):
    save_with_tokenizer(build("deepseek", n_routed_experts=8, moe_intermediate_size=64), tmp_path)
    line, report = run("deepseek_moe.py", "w5 w6", "--tokens", 3)
    assert re.fullmatch(r"w\d+ w\d+ w\d+", line) and report.layers["model.layers.1.mlp.experts.down_proj"] == "sym_int4"


@pytest.mark.parametrize("low_bit", ["fp8", "fp6", "sym_int8", "sym_int4"])
def test_phi3_vision(run, tmp_path, low_bit):
    save(*phi3_v(), tmp_path)
    picture(30, 20).save(image := tmp_path / "image.jpg")
    line, report = run("phi3_vision.py", "w5", image, image, "--tokens", 3, "--low-bit", low_bit)
    assert re.fullmatch(r"w\d+ w\d+ w\d+", line) and report.fast_path and not report.notes
    assert report.layers["model.vision_embed_tokens.img_projection.0"].startswith(low_bit)


def test_quanto_latency(run, tmp_path):
    save_with_tokenizer(build(), tmp_path)
    line, report = run("quanto_latency.py", "--tokens", 3)
    assert line.startswith("qint4 runs") and report.fast_path
