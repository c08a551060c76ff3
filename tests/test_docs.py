"""The manual's examples, run in a folder where tiny models stand under the names that they use."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import test_gguf
import test_imported
import transformers
from served import byte_model, byte_tokenizer, save_byte_model, serving
from tiny import build, prompt
from tiny_vision import phi3_v, picture, save
from torch import nn

import lowbit
from lowbit.cli import _parser, main
from lowbit.transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def commands(start):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    return [found[0] for line in lines if (found := re.search(rf"\b{start}.*", line))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "MODEL"):
        save_byte_model(folder / name, max_position_embeddings=600)
    save(*phi3_v(), folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    for name in ("before.jpg", "after.png"):
        picture(40, 30).save(folder / name)
    gguf = test_gguf.write(
        folder / "model.Q4_K_M.gguf", build(hidden_size=256, intermediate_size=256), {"": test_gguf.Type.Q4_K}
    )
    test_imported.write(folder / "owner/model-GPTQ", *test_imported.gptq(4, 32))
    (folder / "owner/model-GGUF").mkdir()
    shutil.copy(gguf, folder / "owner/model-GGUF")
    (folder / "FILE").write_text("Some words to read and to read again. " * 15)
    (folder / "in.jsonl").write_text(blocks("serving.md", "json")[0])
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, files, monkeypatch):
    monkeypatch.chdir(files)
    model = (
        transformers.AutoModelForCausalLM.from_pretrained("MODEL")
        if page == "migration.md"
        else lowbit.optimize_model(byte_model())
    )
    lowbit.optimize_model(nn.Linear(8, 8)).save_low_bit("linear")
    names = {"model": model, "small": lowbit.optimize_model(byte_model(num_hidden_layers=1)), "folder": "linear"}
    names |= {"inputs": {"input_ids": prompt(1, 5)}, "MyModule": lambda: nn.Linear(8, 8)}
    exec("import lowbit, torch", names)
    names["AutoModelForCausalLM"] = AutoModelForCausalLM
    with serving(lowbit.optimize_model(byte_model()), byte_tokenizer()) as server:
        for block in blocks(page, "python"):
            exec(block.replace(":8000", f":{server.port}").replace('"smol"', '"tiny"'), names)
    assert lowbit.report(names["model"]).backend.startswith("cpu")


@pytest.mark.parametrize("command", commands("lowbit "))
def test_commands_run(command, files, monkeypatch):
    monkeypatch.chdir(files)
    arguments = shlex.split(command.replace("https://example.com/", ""))[1:]
    if arguments[0] == "serve" or "--ray-address" in arguments:  # test_server.py and test_ray.py start these
        assert _parser().parse_args(arguments).model
    else:
        assert main([re.sub(r"(,\w+){3,}", "", word) for word in arguments]) == 0  # a long list of formats is cut


@pytest.mark.parametrize("command", commands("python "))
def test_benchmark_commands_name_real_options(command):
    source = (ROOT / command.split()[1]).read_text(encoding="utf-8")
    assert all(f'"{option}"' in source for option in re.findall(r"--[\w-]+", command))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
