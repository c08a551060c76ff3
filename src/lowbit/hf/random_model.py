"""A model of a given shape with random weights, for timing where the checkpoint is out of reach."""

from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from lowbit import backends
from lowbit.hf.convert import convert
from lowbit.hf.options import Options


def random_model(config: Any, low_bit: str | None, device: str | torch.device) -> Any:
    options, device = Options(low_bit), backends.present_device(device)
    with no_init_weights():  # untouched memory costs nothing
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.fill_(0 if name.endswith("bias") else 1)
            continue
        # Rows are overlapping windows of a little noise, so the float model takes next to no memory.
        columns, rows = parameter.shape[-1], parameter.numel() // parameter.shape[-1]
        noise = torch.randn(rows + columns, generator=generator, device=device).mul_(0.02).to(parameter.dtype)
        parameter.data = noise.unfold(0, columns, 1)[:rows].unflatten(0, parameter.shape[:-1])
    model.tie_weights()
    return convert(model, options, torch.float32 if device.type == "cpu" else None, {"": device}, is_fresh=True)
