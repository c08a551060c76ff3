"""Time lowbit beside llama.cpp, OpenVINO GenAI and stock transformers on this CPU, taking turns within one run.

    python benchmarks/peers.py HuggingFaceTB/SmolLM2-135M-Instruct --long 4096

The first run installs the peers in an environment of their own, which compiles llama.cpp for this CPU (it needs a C++
compiler), and converts the model for each.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
RUNTIMES = ("lowbit", "llama.cpp", "OpenVINO", "transformers")
PACKAGES = ("optimum~=2.3.0", "transformers<5.16", "nncf", "openvino-genai", "pillow", "requests", "sentencepiece")
ENVIRONMENT = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
SHORT_PROMPT, DECODED = 4, 64


def install_peers(folder):
    python, done = folder / "env" / "bin" / "python", folder / "installed"
    if not done.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)

        def pip(*arguments):
            subprocess.run(
                [python, "-m", "pip", *arguments], check=True, env={"CMAKE_ARGS": "-DGGML_NATIVE=ON"} | ENVIRONMENT
            )

        pip("install", f"torch=={version('torch').split('+')[0]}", *PACKAGES)
        pip("install", "--no-deps", "optimum-intel==2.4.0")  # its torchvision is not needed for text models
        pip("uninstall", "--yes", "openvino-telemetry")  # without it, OpenVINO's tools send nothing
        pip("download", "--no-deps", "--no-binary", "llama-cpp-python", "llama-cpp-python", "--dest", folder)
        source = next(folder.glob("llama_cpp_python-*.tar.gz"))
        pip("install", "--no-cache-dir", source)
        with tarfile.open(source) as archive:
            archive.extractall(folder, filter="data")
        done.touch()
    return python


class Worker:
    def __init__(self, stack, command, log):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}
        self.process, self.log = (
            stack.enter_context(subprocess.Popen(command, text=True, env=ENVIRONMENT, **pipes)),
            log,
        )
        self.version = self.reply()

    def reply(self):
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"A runtime stopped. See {self.log}")
        return json.loads(line)

    def time(self, prompt_length, count):
        time.sleep(0.3)  # the last runtime's threads stop spinning
        print(
            json.dumps([random.choices(range(100, 5000), k=prompt_length), count]), file=self.process.stdin, flush=True
        )
        return self.reply()


def measure(workers, long, prompts, rounds):
    """Median tokens a second, by work and runtime."""
    cases = [(512, 1, "prefill of 512", None), (SHORT_PROMPT, DECODED, None, "decode")]
    cases += [(long, DECODED, f"prefill of {long:,}", "decode after it")] if long else []
    cases = [(length, 1, f"prefill of {length:,}", None) for length in prompts] or cases
    rates = {}
    for worker in workers.values():
        worker.time(512, 4)
    for _ in range(rounds):
        for length, count, *works in cases:
            for runtime, worker in workers.items():
                for work, tokens, seconds in zip(works, (length, count), worker.time(length, count)):
                    if work:
                        rates.setdefault(work, {}).setdefault(runtime, []).append(tokens / seconds)
    return {
        work: {runtime: statistics.median(values) for runtime, values in row.items()} for work, row in rates.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--long", type=int, help="also time a prompt of this length, and decoding after it")
    parser.add_argument("--prompts", nargs="+", type=int, default=[], help="time only prompts of these lengths")
    parser.add_argument("--low-bit", default="sym_int4")
    parser.add_argument("--gguf", action="store_true", help="have lowbit read llama.cpp's Q4_0 file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", choices=RUNTIMES[1:], default=RUNTIMES[1:])
    parser.add_argument("--threads", type=int, help="default: torch's, one per physical core")
    parser.add_argument("--folder", type=Path, default=HERE / ".peers", help="for the peers and their files")
    parser.add_argument("--json", type=Path, help="also write the result here")
    arguments = parser.parse_args()

    import torch

    folder, threads = arguments.folder.absolute(), arguments.threads or torch.get_num_threads()
    peers_python = install_peers(folder)
    with ExitStack() as stack:
        workers = {}
        for runtime in (*arguments.peers, "lowbit"):
            python = peers_python if runtime in ("llama.cpp", "OpenVINO") else sys.executable
            reads_gguf = arguments.gguf and runtime == "lowbit"
            model = folder / f"{Path(arguments.model).name}.Q4_0.gguf" if reads_gguf else arguments.model
            command = [python, HERE / "peer_worker.py", runtime, model, folder, str(threads)]
            command += [arguments.low_bit] * (runtime == "lowbit")
            workers[runtime] = Worker(stack, command, folder / f"{runtime}.log")
            print(f"{runtime}: {workers[runtime].version}", flush=True)
        rates = measure(workers, arguments.long, arguments.prompts, arguments.rounds)

    print(f"\n| Tokens/s, {threads} threads | {' | '.join(workers)} | lowbit / best peer |")
    print("|---" * (len(workers) + 2) + "|")
    for work, row in rates.items():
        ratio = row["lowbit"] / max(row[peer] for peer in arguments.peers)
        print(f"| {work} | {' | '.join(f'{rate:,.1f}' for rate in row.values())} | {ratio:.2f} |")
    if arguments.json:
        versions = {runtime: worker.version for runtime, worker in workers.items()}
        result = {"model": arguments.model, "threads": threads, "versions": versions, "tokens_per_second": rates}
        arguments.json.write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
