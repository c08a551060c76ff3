"""Peak resident memory of loading a full-size model with random weights, and generating with it.

    python benchmarks/memory.py write CONFIG FOLDER [--pickle]
    python benchmarks/memory.py load FOLDER [--stock]
    python benchmarks/memory.py prompts MODEL

`write` makes bf16 safetensors shards, or one float32 pytorch_model.bin. `load` gives sym_int4, through lowbit's
`from_pretrained`, or with `--stock` through transformers' in bf16 with device_map="auto" and then `optimize_model`.
`prompts` shows how the peak grows with the length of a padded batch of two.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

import lowbit
from lowbit.bench.suite import peak_resident

TENSORS_PER_SHARD = 800


def write(config_path: Path, folder: Path, is_pickled: bool) -> None:
    dtype = torch.float32 if is_pickled else torch.bfloat16
    config = transformers.AutoConfig.for_model(**json.loads(config_path.read_bytes()))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    blanks = revert_weight_conversion(model, model.state_dict())
    # Each matrix is a window on the same noise, so the model need not fit in memory.
    count = max(blank.numel() for blank in blanks.values()) + len(blanks)
    noise = torch.randn(count, dtype=dtype).mul_(0.02).view(torch.uint8).numpy()
    tensors = {
        name: torch.frombuffer(noise, dtype=dtype, count=x.numel(), offset=index * dtype.itemsize).view(x.shape)
        if x.ndim > 1
        else torch.full(x.shape, 0 if name.endswith("bias") else 1, dtype=dtype)
        for index, (name, x) in enumerate(blanks.items())
    }
    model.config.save_pretrained(folder)
    if is_pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
        return
    shards = {name: f"model-{index // TENSORS_PER_SHARD}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def load(folder: Path, is_stock: bool) -> None:
    def done(step: str) -> None:
        print(f"{step}: {time.perf_counter() - start:.0f} s, peak {peak_resident() / 2**30:.2f} GiB", flush=True)

    start = time.perf_counter()
    if is_stock:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="auto")
        done(f"loaded, with {sum(x.nbytes for x in model.parameters() if x.is_meta) / 2**30:.1f} GiB on disk")
        lowbit.optimize_model(model)
    else:
        model = lowbit.transformers.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    done("converted")
    model.generate(torch.arange(10, 42, device=model.device)[None], max_new_tokens=16, min_new_tokens=16)
    done("generated")
    print(lowbit.report(model))


def prompts(name: Path) -> None:
    model = lowbit.transformers.AutoModelForCausalLM.from_pretrained(str(name), load_in_4bit=True)
    for length in (500, 2500, 5000, 8000):
        ids = torch.randint(10, 5000, (2, length))
        mask = torch.arange(length) >= torch.tensor([[0], [7]])
        model.generate(ids, attention_mask=mask, max_new_tokens=4)
        print(f"2 x {length:,} tokens: peak {peak_resident() / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    writing, loading = commands.add_parser("write"), commands.add_parser("load")
    writing.add_argument("config", type=Path)
    writing.add_argument("--pickle", action="store_true")
    loading.add_argument("--stock", action="store_true")
    for command in (writing, loading, commands.add_parser("prompts")):
        command.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "write":
        write(arguments.config, arguments.folder, arguments.pickle)
    elif arguments.command == "prompts":
        prompts(arguments.folder)
    else:
        load(arguments.folder, arguments.stock)
