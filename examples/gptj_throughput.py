"""Sequences a second through GPT-J's forward pass: bfloat16 on the fast path, with no quantization."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

import lowbit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="EleutherAI/gpt-j-6b")
parser.add_argument("--device", default="cpu")
parser.add_argument("--shape", type=int, nargs=2, default=[24, 384], metavar=("ROWS", "TOKENS"))
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
model = lowbit.llm.optimize(model, dtype=torch.bfloat16, inplace=True, device=arguments.device)
print(lowbit.report(model))

ids = torch.randint(model.config.vocab_size, arguments.shape, device=model.device)
seconds = []
with torch.inference_mode():
    for _ in range(arguments.rounds):
        start = time.perf_counter()
        model(ids).logits[0, -1, 0].item()  # reading a result waits for the device
        seconds.append(time.perf_counter() - start)
print(f"{len(ids) / min(seconds):.2f} sequences/s")
