"""Ask DeepSeek-MoE a question. Its weights go to 4 bits as they are read, so the float model is never in memory."""

import argparse

from transformers import AutoTokenizer

from lowbit.transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--model", default="deepseek-ai/deepseek-moe-16b-chat")
parser.add_argument("--device", default="cpu")
parser.add_argument("--tokens", type=int, default=128)
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model, load_in_4bit=True, device_map=arguments.device)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

chat = [{"role": "user", "content": arguments.question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
(ids,) = model.generate(**inputs, max_new_tokens=arguments.tokens)
print(tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True))
