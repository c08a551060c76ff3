"""Which drafter a call of `generate` gets."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from lowbit.engine import Engine, Predictor
from lowbit.engine.drafts import Assistant, Drafter, Lookup, default_lookahead
from lowbit.hf.families import Unsupported, headed_stack


def own_stack(model: Any) -> Any:
    """The stack on the fast path that feeds the model's head, or None."""
    stack = headed_stack(model)
    return stack if hasattr(stack, "lowbit_fast_path") else None


def predictor_of(model: Any, engine: Engine) -> Predictor:
    head = model.get_output_embeddings()
    dtype = None if engine.has_head else model.dtype
    vocabulary = engine.decoder.vocabulary or head.weight.shape[0]
    return Predictor(engine, vocabulary, model.get_input_embeddings(), lambda hidden: head(hidden.to(dtype)))


def lookahead_of(config: GenerationConfig) -> int | None:
    """The longest draft that the caller asked for, if any."""
    lookahead = getattr(config, "lookahead", None)
    if lookahead is not None and (type(lookahead) is not int or lookahead < 0):
        raise ValueError(f"lookahead must be a whole number of tokens, or 0 for no drafts, not {lookahead!r}.")
    return config.prompt_lookup_num_tokens if lookahead is None else lookahead


def drafter_for(engine: Engine, input_ids: Tensor, config: GenerationConfig, assistant: Any) -> Drafter | None:
    """Raises `Unsupported` for a kind of drafting that only transformers' loop has."""
    for name in ("assistant_early_exit", "use_mtp", "speculation_type", "assistant_ensemble_weight"):
        if getattr(config, name, None):
            raise Unsupported(f"the call asked for {name}")
    lookahead = lookahead_of(config)
    if lookahead == 0 or len(input_ids) > 1:
        return None
    lookahead = min(lookahead or default_lookahead(engine.backend), engine.max_rows - 1)
    if assistant is None:
        return Lookup(input_ids[0].tolist(), lookahead, engine.decoder.vocabulary, engine.backend)
    if (stack := own_stack(assistant)) is None:
        raise Unsupported("the assistant model has no fast path")
    own = stack.lowbit_fast_path.engine(stack)
    if own.decoder.vocabulary != engine.decoder.vocabulary:
        raise Unsupported("the assistant model has another vocabulary, or its head is outside the recorded step")
    return Assistant(input_ids[0].tolist(), lookahead, predictor_of(assistant, own))
