"""Ask Phi-3-vision about one or more images."""

import argparse

from transformers import AutoProcessor

import lowbit
from lowbit.transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("images", nargs="+", metavar="PATH_OR_URL")
parser.add_argument("--model", default="microsoft/Phi-3-vision-128k-instruct")
parser.add_argument("--low-bit", default="fp8", help="or fp6, sym_int8, sym_int4")
parser.add_argument("--device", default="cpu")
parser.add_argument("--tokens", type=int, default=128)
arguments = parser.parse_args()

images = [lowbit.images.load(source) for source in arguments.images]
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, load_in_low_bit=arguments.low_bit, device_map=arguments.device
)
processor = AutoProcessor.from_pretrained(arguments.model)

parts = [*({"type": "image"} for _ in images), {"type": "text", "text": arguments.question}]
prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
inputs = processor(prompt, images).to(model.device)
(ids,) = model.generate(**inputs, max_new_tokens=arguments.tokens, eos_token_id=processor.tokenizer.eos_token_id)
print(processor.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True))
