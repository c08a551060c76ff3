"""Time sizes and modes that nothing was tuned for, beside the float model that they start from. Weights are random.

python benchmarks/corners.py [--device cuda] [--only WORD]
"""

import argparse
import copy
import statistics
import time
from functools import partial

import torch
import transformers

import lowbit

SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOL |= {"num_hidden_layers": 30, "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
ODD = {"hidden_size": 1000, "intermediate_size": 2731, "num_attention_heads": 10, "num_key_value_heads": 5}
ODD |= {"num_hidden_layers": 6, "vocab_size": 150_001, "tie_word_embeddings": True}
SMALL = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 12, "vocab_size": 32000}
EXPERTS = SMALL | {"num_hidden_layers": 6, "intermediate_size": 512, "num_local_experts": 32}


def ids(model, rows, length):
    return torch.randint(3, 30000, (rows, length), device=model.device)


def generate(model, rows=1, length=33, count=16, **options):
    prompt = ids(model, rows, length)
    return model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, min_new_tokens=count, **options
    )


def forward(model, rows, length, **options):
    return model(ids(model, rows, length), **options)


def first_tokens(*lengths):
    return {f"first token after {length:,}": partial(generate, length=length, count=1) for length in lengths}


def batches(*sizes):
    return {f"generate, batch of {rows}": partial(generate, rows=rows) for rows in sizes}


def forwards(*shapes):
    return {f"forward of {rows} x {length}": partial(forward, rows=rows, length=length) for rows, length in shapes}


MODES = {
    "top-p": partial(generate, do_sample=True, top_k=0, top_p=0.9),
    "4 beams": partial(generate, num_beams=4),
    "repetition penalty": partial(generate, repetition_penalty=1.2),
}
LLAMA = first_tokens(1, 7, 33, 700, 8000) | batches(1, 2, 3, 5, 24) | forwards((1, 1), (3, 33), (1, 700)) | MODES
LLAMA["hidden states (general tier)"] = partial(generate, output_hidden_states=True, return_dict_in_generate=True)
CAUSAL = transformers.AutoModelForCausalLM
MODELS = [
    ("Llama 135M", CAUSAL, "llama", SMOL, "sym_int4", LLAMA),
    ("Llama 135M, not quantized", CAUSAL, "llama", SMOL, None, batches(1, 24) | forwards((1, 700))),
    ("Odd widths, 150,001 words", CAUSAL, "llama", ODD, "sym_int4", batches(1, 5) | forwards((1, 700)) | MODES),
    ("BLOOM (general tier)", CAUSAL, "bloom", SMALL, "sym_int4", batches(1, 24) | forwards((1, 700))),
    ("gpt-oss (general tier)", CAUSAL, "gpt_oss", EXPERTS, "sym_int4", batches(1, 24) | forwards((1, 700))),
    ("BERT", transformers.AutoModel, "bert", {}, "sym_int4", forwards((1, 7), (3, 33), (24, 128))),
    ("T5", transformers.AutoModelForSeq2SeqLM, "t5", {"decoder_start_token_id": 0}, "sym_int4", batches(1, 5)),
]


def seconds(work, model):
    start = time.perf_counter()
    with torch.no_grad():
        work(model)
    torch.get_device_module(model.device).synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="the rows that hold this text")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    print("| Model | Work | transformers, ms | lowbit, ms | Gain |\n|---|---|---|---|---|")
    for name, auto, kind, shape, low_bit, works in MODELS:
        works = {label: work for label, work in works.items() if arguments.only in f"{name} {label}"}
        if not works:
            continue
        with torch.device(arguments.device):
            stock = auto.from_config(transformers.AutoConfig.for_model(kind, **shape), dtype=dtype).eval()
        models = stock, lowbit.optimize_model(copy.deepcopy(stock), low_bit)
        for label, work in works.items():
            times = [[seconds(work, model) for model in models]]
            if times[0][0] < 2:  # long work is timed once
                times = [[seconds(work, model) for model in models] for _ in range(1 if times[0][0] > 0.4 else 5)]
            theirs, ours = map(statistics.median, zip(*times))
            print(f"| {name} | {label} | {1e3 * theirs:,.1f} | {1e3 * ours:,.1f} | {theirs / ours:.1f} x |", flush=True)


if __name__ == "__main__":
    main()
