"""`lowbit bench`."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import transformers

from lowbit.bench import run
from lowbit.cli.loading import load_model, set_up
from lowbit.hf.options import DEFAULT_FORMAT
from lowbit.hf.random_model import random_model


def bench(arguments: Namespace) -> None:
    set_up(arguments)
    low_bit = arguments.low_bit or DEFAULT_FORMAT

    def load() -> Any:
        if not arguments.random_weights:
            return load_model(arguments)
        config = transformers.AutoConfig.from_pretrained(arguments.model, trust_remote_code=arguments.trust_remote_code)
        return random_model(config, low_bit, arguments.device)

    result = run(load, arguments.prompt_tokens, arguments.new_tokens, arguments.batch_size, arguments.rounds)
    print(json.dumps({"model": arguments.model, **asdict(result)}, indent=2) if arguments.json else result)
