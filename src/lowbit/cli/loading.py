"""Load the model that the command line names."""

import sys
from argparse import Namespace
from typing import Any

import torch
import transformers

from lowbit.hf.inspection import report
from lowbit.hf.load import is_low_bit
from lowbit.transformers import AutoModelForCausalLM

DEFAULT_FORMAT = "sym_int4"


def set_up(arguments: Namespace) -> None:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)


def load_model(arguments: Namespace) -> Any:
    print(f"Loading {arguments.model}", file=sys.stderr)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model,
        load_in_low_bit=arguments.low_bit or (None if is_low_bit(arguments.model) else DEFAULT_FORMAT),
        device_map=arguments.device,
        trust_remote_code=arguments.trust_remote_code,
    )
    summary = report(model)
    if not summary.fast_path:
        print(f"Running without the fast path: {summary.reason}.", file=sys.stderr)
    return model
