"""Run the prompt of a call of `generate`."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from lowbit.engine import Engine
from lowbit.hf.families import Unsupported
from lowbit.hf.forward import CACHE_NAME, PREFILL, last_logits
from lowbit.hf.speculation import own_stack

ROW_DIMENSIONS = {"attention_mask": 0, "inputs_embeds": 0, "position_ids": -2}
FOR_TEXT = {*ROW_DIMENSIONS, "use_cache", "logits_to_keep", CACHE_NAME}


class StandIn:
    """Takes a model's place in one of transformers' methods. All that a subclass does not define is the model's."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


def is_stock(model: Any, method: str) -> bool:
    """Whether the model's class takes that method from transformers' mixin, and so a stand-in may run it."""
    return getattr(model.stock_class, method) is getattr(GenerationMixin, method)


class Direct(StandIn):
    """Goes from token ids to logits in one step, where the table's and the head's modules would each be a call."""

    def __init__(self, model: Any, engine: Engine) -> None:
        super().__init__(model)
        self._engine = engine

    def __call__(self, **inputs: Any) -> Any:
        with suppress(Unsupported):
            logits, cache = last_logits(self.model.base_model, self._engine, inputs)
            return CausalLMOutputWithPast(logits=logits[:, None], **{CACHE_NAME: cache})
        return self.model(**inputs)


def run_prompt(
    model: Any, engine: Engine, input_ids: Tensor, config: GenerationConfig, arguments: dict[str, Any]
) -> tuple[Tensor, Any]:
    """Each row's float32 logits, and the cache. Transformers has repeated each prompt for its beams or samples."""
    is_text = all(name in FOR_TEXT or value is None for name, value in arguments.items())
    copies = max(config.num_beams, config.num_return_sequences)
    runs_once = copies > 1 and is_text and not arguments[CACHE_NAME].get_seq_length()
    arguments = {**arguments, PREFILL: engine}
    if runs_once:
        input_ids = input_ids[::copies]
        for name, dimension in ROW_DIMENSIONS.items():
            if arguments.get(name) is not None:
                arguments[name] = arguments[name].movedim(dimension, 0)[::copies].movedim(0, dimension)
    is_direct = own_stack(model) is model.base_model and is_stock(model, "_prefill")
    output = type(model)._prefill(
        Direct(model, engine) if is_direct else model, input_ids, config, arguments, not config.is_assistant
    )
    logits, cache = output.logits[:, -1].float(), output[CACHE_NAME]
    if runs_once:
        logits = logits.repeat_interleave(copies, 0)
        cache.batch_repeat_interleave(copies)
    return logits, cache
