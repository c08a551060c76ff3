"""Milliseconds a token before and after quantizing, with optimum-quanto's calls and its measure."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

from lowbit.bench import latency
from lowbit.quanto import freeze, qtypes, quantize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--weights", default="qint4", choices=qtypes)
parser.add_argument("--device", default="cpu")
parser.add_argument("--tokens", type=int, default=128, help="in the prompt, and again in the answer")
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model, device_map=arguments.device)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
work = {"prompt_length": arguments.tokens, "nb_tokens": arguments.tokens, "iterations": 3}

before = latency(model, tokenizer, arguments.device, **work)
quantize(model, weights=arguments.weights)
freeze(model)
after = latency(model, tokenizer, arguments.device, **work)
print(f"{arguments.weights} runs {before / after:.1f} x as fast")
