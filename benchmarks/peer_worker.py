"""One runtime, loaded once, that times a generation for each request on standard input.

    python peer_worker.py RUNTIME MODEL FOLDER THREADS [FORMAT]

A request is a JSON line [prompt ids, tokens to decode]. The reply is the seconds for [the first, the rest].
llama.cpp's and OpenVINO's files are made in FOLDER on first use.
"""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

CONTEXT = 8192


class Clock:
    """A transformers streamer. Its first `put` brings the prompt."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        self.seconds = self.times[2] - self.times[0], self.times[-1] - self.times[2]


def through_generate(model, **options):
    import torch

    def run(ids, count):
        prompt, clock = torch.tensor([ids]), Clock()
        model.generate(
            prompt, max_new_tokens=count + 1, min_new_tokens=count + 1, do_sample=False, streamer=clock, **options
        )
        return clock.seconds

    return run


def lowbit(name, folder, threads, low_bit="sym_int4"):
    import torch

    import lowbit

    torch.set_num_threads(threads)
    model = lowbit.transformers.AutoModelForCausalLM.from_pretrained(name, load_in_low_bit=low_bit)
    # Random prompts repeat themselves, which would flatter speculation.
    return through_generate(model, lookahead=0), f"{lowbit.__version__}, {lowbit.report(model).backend}"


def transformers(name, folder, threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return through_generate(model), f"{transformers.__version__}, {model.dtype}"


def llama_cpp(name, folder, threads):
    import llama_cpp
    import numpy as np
    from huggingface_hub import snapshot_download

    path = folder / f"{Path(name).name}.Q4_0.gguf"
    if not path.exists():
        source = (
            name
            if Path(name).is_dir()
            else snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
        )
        converter, wide = (
            next(folder.glob("llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py")),
            folder / "f16.gguf",
        )
        subprocess.run([sys.executable, converter, source, "--outtype", "f16", "--outfile", wide], check=True)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(settings)):
            raise RuntimeError("llama.cpp could not quantize the model")
        wide.unlink()
    model = llama_cpp.Llama(
        str(path), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )

    def next_token(ids):
        model.eval(ids)
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).argmax())

    def run(ids, count):
        model.reset()
        start = time.perf_counter()
        token = next_token(ids)
        first = time.perf_counter()
        for _ in range(count):
            token = next_token([token])
        return first - start, time.perf_counter() - first

    return run, f"llama-cpp-python {llama_cpp.__version__}, Q4_0 of {path.stat().st_size / 1e6:.0f} MB"


def openvino(name, folder, threads):
    import numpy as np
    import openvino
    import openvino_genai

    path = folder / f"{Path(name).name}.int4"
    if not (path / "openvino_model.bin").exists():
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(name)
        group = 64 if config.hidden_size % 128 else 128
        export = [
            Path(sys.executable).with_name("optimum-cli"),
            "export",
            "openvino",
            "--task",
            "text-generation-with-past",
        ]
        weights = ["--weight-format", "int4", "--sym", "--ratio", "1", "--group-size", str(group)]
        subprocess.run([*export, "--model", name, *weights, path], check=True)
    pipeline = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads)

    def run(ids, count):
        prompt = openvino.Tensor(np.array([ids], np.int64))
        metrics = pipeline.generate(prompt, max_new_tokens=count + 1, ignore_eos=True, do_sample=False).perf_metrics
        return metrics.get_ttft().mean / 1e3, metrics.get_tpot().mean / 1e3 * count

    return run, f"GenAI {openvino_genai.__version__.split('-')[0]}, int4"


RUNTIMES = {"lowbit": lowbit, "llama.cpp": llama_cpp, "OpenVINO": openvino, "transformers": transformers}

if __name__ == "__main__":
    runtime, name, folder, threads, *rest = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the libraries' own output goes to the log
    run, version = RUNTIMES[runtime](name, Path(folder), int(threads), *rest)
    print(json.dumps(version), file=replies)
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), file=replies)
