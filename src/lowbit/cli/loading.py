"""Load the model that the command line names."""

import os
import sys
from argparse import Namespace
from typing import Any

import torch
import transformers

from lowbit.hf.inspection import report
from lowbit.hf.options import AUTO
from lowbit.transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def set_up(arguments: Namespace) -> None:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)


def load_model(arguments: Namespace, with_images: bool | None = False) -> Any:
    """`with_images` is True if the model must take images, and None if it should where it can."""
    print(f"Loading {arguments.model}", file=sys.stderr)
    model = _auto_class(arguments, with_images).from_pretrained(
        arguments.model,
        load_in_low_bit=arguments.low_bit or AUTO,
        kv_cache_bits=arguments.kv_cache_bits,
        device_map=arguments.device,
        trust_remote_code=arguments.trust_remote_code,
    )
    summary = report(model)
    if not summary.fast_path:
        print(f"Running without the fast path: {summary.reason}.", file=sys.stderr)
    return model


def _auto_class(arguments: Namespace, with_images: bool | None) -> Any:
    """Where a model can be loaded with or without its vision tower, the tower comes only if it is needed."""
    if os.path.isfile(arguments.model):
        if with_images:
            raise ValueError(f"{arguments.model} is a single file, and so holds no vision tower that lowbit can read.")
        return AutoModelForCausalLM
    try:
        config = transformers.AutoConfig.from_pretrained(arguments.model, trust_remote_code=arguments.trust_remote_code)
    except (OSError, ValueError):  # loading will explain
        return AutoModelForCausalLM
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if with_images and not sees:
        raise ValueError(f"{arguments.model} is a {config.model_type} model, which takes no images.")
    needs_tower = with_images is not False or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if sees and needs_tower else AutoModelForCausalLM
