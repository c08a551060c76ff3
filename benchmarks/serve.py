"""Time `lowbit serve` over HTTP on loopback, and speculation in `generate`.

    python benchmarks/serve.py throughput HuggingFaceTB/SmolLM2-1.7B-Instruct --peers benchmarks/.peers
    python benchmarks/serve.py throughput benchmarks/llama-3-8b.json --device cuda --clients 64

For throughput, MODEL may be a config's .json file: that shape, with random weights and a made-up vocabulary.
"""

import argparse
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

PLAIN = ("--lookahead", "0", "--no-prefix-reuse")  # random prompts repeat themselves, which would flatter both
GREEDY = {"temperature": 0, "ignore_eos": True}
EDITS = ["Repeat this passage word for word.", "Fix any spelling mistakes in this passage, and change nothing else."]
QUESTIONS = [
    "Write a short story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Give me advice for my first week in a new job.",
    "Compare trains and planes for a trip across Europe.",
]


def is_shape(name):
    return name.endswith(".json")


def tokenizer_of(name):
    import tokenizers
    import transformers

    if not is_shape(name):
        return transformers.AutoTokenizer.from_pretrained(name)
    size = json.loads(Path(name).read_text())["vocab_size"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}w3"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def host_shape(arguments):
    """What `lowbit serve` does, for a model that has no files."""
    from transformers import AutoConfig

    from lowbit.hf.random_model import random_model
    from lowbit.serve import app
    from lowbit.serve.service import Service
    from lowbit.serve.settings import Settings

    model = random_model(AutoConfig.from_pretrained(arguments.model), arguments.low_bit, arguments.device)
    settings = Settings(lookahead=0, prefix_reuse=False, max_running=arguments.clients)
    service = Service(model, tokenizer_of(arguments.model), arguments.model, settings)
    app.run(service, app.reserve("127.0.0.1", arguments.port))


@contextmanager
def started(command):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)], stdout=sys.stderr) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    sys.exit("A server stopped.")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def lowbit_server(arguments, *options):
    common = [arguments.model, "--device", arguments.device, "--low-bit", arguments.low_bit]
    if is_shape(arguments.model):
        return started([sys.executable, __file__, "host", *common, "--clients", str(arguments.clients)])
    return started([sys.executable, "-m", "lowbit", "serve", *common, *options])


def llama_rate(arguments):
    import torch

    python, model = arguments.peers / "env/bin/python", arguments.peers / f"{Path(arguments.model).name}.Q4_0.gguf"
    sizes = map(str, (torch.get_num_threads(), arguments.clients, arguments.prompt_tokens, arguments.new_tokens))
    run = subprocess.run([python, Path(__file__).with_name("llama_crowd.py"), model, *sizes], capture_output=True)
    if run.returncode:
        sys.exit(run.stderr.decode()[-2000:])
    return arguments.clients * arguments.new_tokens / float(run.stdout)


@contextmanager
def exchange(port, path, body=None):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body, {"content-type": "application/json"})
        yield connection.getresponse()


def is_healthy(port):
    try:
        with exchange(port, "/health") as response:
            return response.status == 200
    except ConnectionError:
        return False


class Answer(NamedTuple):
    first_seconds: float
    seconds: float
    usage: dict
    text: str


def chat(port, messages, **options):
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}} | GREEDY | options
    start, first, pieces, usage = time.perf_counter(), None, [], None
    with exchange(port, "/v1/chat/completions", json.dumps(body)) as response:
        assert response.status == 200, response.read()
        for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            assert "error" not in chunk, chunk
            usage = chunk.get("usage") or usage
            if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                first = first or time.perf_counter()
                pieces.append(piece)
    end = time.perf_counter()
    return Answer((first or end) - start, end - start, usage, "".join(pieces))


def user(text):
    return [{"role": "user", "content": text}]


def random_chats(tokenizer):
    """A function that makes a fresh conversation of a given number of tokens."""
    words = [word for token in range(300, 5000) if re.fullmatch(r"[a-z]\w+", word := tokenizer.decode(token).strip())]
    words = [word for word in words if len(tokenizer.tokenize(f" {word}")) == 1]
    frame = len(tokenizer.apply_chat_template(user("Continue:"), add_generation_prompt=True, return_dict=False))
    return lambda length: user(" ".join(["Continue:", *random.choices(words, k=length - frame)]))


def throughput(arguments):
    """Output tokens over the time from the first request to the last token, so prefill counts against it."""
    clients, length, count = arguments.clients, arguments.prompt_tokens, arguments.new_tokens
    make = random_chats(tokenizer_of(arguments.model))
    options = {"max_tokens": count, "temperature": arguments.temperature, "top_p": arguments.top_p}
    with lowbit_server(arguments, *PLAIN, "--max-running", str(clients)) as port, ThreadPoolExecutor(clients) as pool:
        chat(port, make(length), **options | {"max_tokens": 4})
        for _ in range(arguments.rounds):
            chats, start = [make(length) for _ in range(clients)], time.perf_counter()
            answers = list(pool.map(lambda messages: chat(port, messages, **options), chats))
            rate = clients * count / (time.perf_counter() - start)
            lengths = {(answer.usage["prompt_tokens"], answer.usage["completion_tokens"]) for answer in answers}
            assert lengths == {(length, count)}, lengths
            first = statistics.median(answer.first_seconds for answer in answers)
            print(f"lowbit: {rate:,.1f} output tokens/s, first token after {first:.2f} s (median)", flush=True)
            if arguments.peers:
                print(f"llama.cpp: {llama_rate(arguments):,.1f} output tokens/s", flush=True)


def load(name, arguments):
    from lowbit.transformers import AutoModelForCausalLM

    options = {"load_in_low_bit": arguments.low_bit, "device_map": arguments.device}
    return AutoModelForCausalLM.from_pretrained(name, **options), tokenizer_of(name)


def generate(model, tokenizer, messages, **options):
    """The stopwatch of one greedy call, its whole time and its tokens."""
    from lowbit.bench import Stopwatch

    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    start, watch = time.perf_counter(), Stopwatch()
    tokens = model.generate(**inputs, do_sample=False, streamer=watch, **options).tolist()
    return watch, time.perf_counter() - start, tokens


def one_client(arguments):
    """Whole calls over HTTP and through `generate`, in turn."""
    (model, tokenizer), count, pairs = load(arguments.model, arguments), arguments.new_tokens, []
    make = random_chats(tokenizer)
    with lowbit_server(arguments, *PLAIN) as port:
        for _ in range(arguments.rounds + 1):
            messages = make(arguments.prompt_tokens)
            _, direct, _ = generate(model, tokenizer, messages, max_new_tokens=count, min_new_tokens=count, lookahead=0)
            time.sleep(0.1)  # this process's threads stop spinning
            pairs.append((count / direct, count / chat(port, messages, max_tokens=count).seconds))
            time.sleep(0.1)
    direct, served = map(statistics.median, zip(*pairs[1:]))
    share = statistics.median(served / direct for direct, served in pairs[1:])
    print(f"generate {direct:,.1f} tokens/s, HTTP {served:,.1f}; the median pair's share is {share:.1%}")


def speculation(arguments):
    """Decode rates of `generate` with and without drafts, in turn."""
    model, tokenizer = load(arguments.model, arguments)
    drafting = {"assistant_model": load(arguments.assistant, arguments)[0]} if arguments.assistant else {}
    passages = [line.strip() for line in arguments.text.read_text("utf-8-sig").splitlines() if 500 < len(line) < 800]
    edits = [f"{EDITS[index % 2]}\n\n{passage}" for index, passage in enumerate(passages[:4])]
    for kind, prompts in {"editing": edits, "chat": QUESTIONS}.items():
        ratios = []
        for prompt in prompts:
            rates = []
            for _ in range(arguments.rounds):
                (plain, _, expected), (drafted, _, tokens) = (
                    generate(model, tokenizer, user(prompt), max_new_tokens=arguments.new_tokens, **options)
                    for options in ({"lookahead": 0}, drafting)
                )
                assert tokens == expected
                rates.append(drafted.decode_rate / plain.decode_rate)
            ratios.append(statistics.median(rates))
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{kind}: {statistics.geometric_mean(ratios):.2f} x plain decode ({each})", flush=True)


def second_turn(arguments):
    """The time to the first token of a chat's second turn, with its first in the cache and without."""
    tokenizer = tokenizer_of(arguments.model)
    text = arguments.text.read_text("utf-8-sig")[:100_000]
    passage = tokenizer.decode(tokenizer.encode(text, verbose=False)[:1900])
    with lowbit_server(arguments) as port:
        for round in range(arguments.rounds):
            opening, other = (user(f"{mark}{round}. Summarise this text.\n\n{passage}") for mark in "AB")
            answer = chat(port, opening, max_tokens=48)
            rest = [{"role": "assistant", "content": answer.text}, *user("Thank you. Who is it about?")]
            warm, cold = (chat(port, start + rest, max_tokens=2) for start in (opening, other))
            cached = warm.usage["prompt_tokens_details"]["cached_tokens"]
            print(
                f"{warm.usage['prompt_tokens']} tokens, {cached} cached: {warm.first_seconds * 1e3:,.0f} ms, against "
                f"{cold.first_seconds * 1e3:,.0f} cold, or {cold.first_seconds / warm.first_seconds:.1f} x sooner"
            )


def soak(arguments):
    """Mixed requests, of which a tenth are malformed and a tenth disconnect. The small cache fills early."""
    make, statuses = random_chats(tokenizer_of(arguments.model)), Counter()
    openings = [make(length) for length in (40, 70, 140)]
    shape = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "array", "maxItems": 2}}}
    tool = {"tools": [{"type": "function", "function": {"name": "clock"}}], "tool_choice": "required"}
    kinds = [{}, {"n": 2, "seed": 1}, {"logprobs": True, "top_logprobs": 3}, {"stop": "e"}, {"response_format": shape}]
    kinds += [tool, {"frequency_penalty": 1, "top_p": 0.8}, {"temperature": 0}]
    faults = [{"messages": []}, {"max_tokens": 10**6}, {"temperature": "hot"}, {"logit_bias": {"-1": 1}}, {"what": 1}]

    def visit(seed):
        chance = random.Random(seed)
        fate, messages = chance.random(), chance.choice(openings) if chance.random() < 0.9 else make(80)
        body = {"messages": messages, "max_tokens": chance.randint(1, 12), "stream": chance.random() < 0.5}
        body |= chance.choice(kinds) | (chance.choice(faults) if fate < 0.07 else {})
        data = json.dumps(body | ({"stream": True, "max_tokens": 500} if fate > 0.9 else {}))
        with exchange(port, "/v1/chat/completions", data[:-9] if 0.07 <= fate < 0.1 else data) as response:
            text = response.read(chance.randrange(700) if fate > 0.9 else None)
            return "left" if fate > 0.9 else 500 if response.status == 200 and b'{"error"' in text else response.status

    with lowbit_server(arguments, "--cache-gb", str(arguments.cache_gb)) as port, ThreadPoolExecutor(16) as pool:
        for start in range(0, arguments.requests, 500):
            statuses.update(pool.map(visit, range(start, min(start + 500, arguments.requests))))
            time.sleep(0.5)
            with exchange(port, "/metrics") as response:
                metrics = dict(re.findall(r"^(\w+) (\S+)$", response.read().decode(), re.MULTILINE))
            blocks, memory = (
                float(metrics[name]) for name in ("lowbit_cache_blocks_used", "process_resident_memory_bytes")
            )
            print(f"{dict(statuses)}: {blocks:.0f} blocks held, {memory / 2**20:,.1f} MiB resident", flush=True)


def main():
    works = {"throughput": throughput, "one-client": one_client, "speculation": speculation}
    works |= {"second-turn": second_turn, "soak": soak, "host": host_shape}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=works)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--low-bit", default="sym_int4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0, help="for throughput")
    parser.add_argument("--top-p", type=float, default=1, help="for throughput")
    parser.add_argument("--peers", type=Path, help="for throughput: the folder that peers.py filled, to time llama.cpp")
    parser.add_argument("--text", type=Path, help="prose with a paragraph a line, for speculation and second-turn")
    parser.add_argument("--assistant", help="for speculation: a model that drafts, in place of prompt lookup")
    parser.add_argument("--requests", type=int, default=5000, help="for soak")
    parser.add_argument("--cache-gb", type=float, default=0.15, help="for soak")
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work in ("speculation", "second-turn") and not arguments.text:
        parser.error(f"{arguments.work} needs --text")
    works[arguments.work](arguments)


if __name__ == "__main__":
    main()
