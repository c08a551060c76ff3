"""Time GPT-J 6B, DeepSeek-MoE 16B and Phi-3-vision at full size with random weights. Nothing is downloaded.

python benchmarks/models_gpu.py [gptj] [deepseek] [phi3_v]
python benchmarks/models_gpu.py --device cpu --layers 1
"""

import argparse
import gc
import statistics
import time
from functools import partial

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

import lowbit
from lowbit.bench.whole_call import generate_exactly, random_prompts
from lowbit.hf.random_model import random_model
from lowbit.models import DeepseekConfig, Phi3VConfig, Phi3VImageProcessor, Phi3VProcessor


def seconds(call, arguments):
    """The median of some calls, after one to warm up."""
    times = []
    for _ in range(1 + arguments.rounds):
        start = time.perf_counter()
        with torch.inference_mode():
            call()
        torch.get_device_module(arguments.device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def show(work, figure, model=None):
    report = model and lowbit.report(model)
    remarks = [report.reason, *report.notes] if report else []
    print(f"| {work} | {figure} | {'; '.join(filter(None, remarks))} |", flush=True)


def gptj(arguments):
    config = transformers.GPTJConfig(n_layer=arguments.layers or 28)
    ids = torch.randint(config.vocab_size, (arguments.rows, 384), device=arguments.device)
    work = f"GPT-J 6B, forward of {len(ids)} x 384"
    with torch.device(arguments.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    stock = seconds(lambda: model(ids), arguments)
    show(f"{work}, transformers, bf16", f"{len(ids) / stock:.2f} sequences/s")
    if arguments.device == "cpu":
        rate = len(ids) / seconds(partial(model.float(), ids), arguments)
        show(f"{work}, transformers, float32", f"{rate:.2f} sequences/s")
    for low_bit in arguments.low_bit or ("bf16", "fp8"):
        model = random_model(config, low_bit, arguments.device)
        ours = seconds(lambda model=model: model(ids), arguments)
        show(f"{work}, `{low_bit}`", f"{len(ids) / ours:.2f} sequences/s, {stock / ours:.2f} x", model)


def deepseek(arguments):
    config = DeepseekConfig(
        vocab_size=102400,
        hidden_size=2048,
        intermediate_size=10944,
        num_hidden_layers=arguments.layers or 28,
        num_attention_heads=16,
        max_position_embeddings=4096,
    )
    for low_bit in arguments.low_bit or ("sym_int4",):
        model, rates = random_model(config, low_bit, arguments.device), []
        for _ in range(1 + arguments.rounds):
            ids, watch = random_prompts(model, 1, 32).to(arguments.device), lowbit.bench.Stopwatch()
            generate_exactly(model, ids, 128, streamer=watch, lookahead=0)
            rates.append(watch.decode_rate)
        show(
            f"DeepSeek-MoE 16B, 128 tokens after 32, `{low_bit}`", f"{statistics.median(rates[1:]):.0f} tokens/s", model
        )


def phi3_v(arguments):
    rotary = {"rope_type": "longrope", "short_factor": [1.05] * 48, "long_factor": [4.0] * 48}
    config = Phi3VConfig(
        num_hidden_layers=arguments.layers or 32,
        max_position_embeddings=131072,
        sliding_window=131072,
        rope_parameters=rotary,
        tower={"num_hidden_layers": arguments.layers or 23},
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    processor = Phi3VProcessor(Phi3VImageProcessor(), transformers.PreTrainedTokenizerFast(tokenizer_object=words))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8))

    def inputs():
        return processor("<|user|>\n<|image_1|>\nWhat is in the image?<|end|>\n<|assistant|>\n", [image]).to(
            arguments.device
        )

    def answer(count):
        return model.generate(**inputs(), max_new_tokens=count, min_new_tokens=count, do_sample=False, lookahead=0)

    prepared = {name: x for name, x in inputs().items() if name != "attention_mask"}
    for low_bit in arguments.low_bit or ("fp8",):
        model = random_model(config, low_bit, arguments.device)
        calls = (inputs, lambda model=model: model.embed(**prepared), lambda: answer(1), lambda: answer(32))
        processing, tower, first, whole = (seconds(call, arguments) for call in calls)
        parts = f"processor {processing:.3f}, tower {tower:.3f}, first token at {first:.3f}"
        show(f"Phi-3-vision, 640 x 480, 32 tokens, `{low_bit}`", f"{whole:.3f} s ({parts})", model)


CASES = {case.__name__: case for case in (gptj, deepseek, phi3_v)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--low-bit", nargs="+", help="formats, in place of each case's own")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, help="fewer layers than the real models have")
    parser.add_argument("--rows", type=int, default=24, help="GPT-J's batch size")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Work | Result | Remarks |\n|---|---|---|")
    for name in arguments.cases or CASES:
        CASES[name](arguments)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
