"""Beam search: transformers' own loop keeps the beams, and a stand-in for the model runs their steps on the engine."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutput

from lowbit.engine import Engine
from lowbit.hf.forward import CACHE_NAME
from lowbit.hf.generate import Decoding
from lowbit.hf.prompt import StandIn, run_prompt
from lowbit.hf.sampling import Sampler


def search(
    model: Any,
    engine: Engine,
    input_ids: Tensor,
    processors: Any,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    arguments: dict[str, Any],
) -> Any:
    sampler = Sampler(processors, config.do_sample, engine.backend, engine.decoder.vocabulary)
    logits, cache = run_prompt(model, engine, input_ids, config, arguments)
    decoding = Decoding(model, engine, cache)

    def process(history: Tensor, scores: Tensor) -> Tensor:
        return sampler.scores(scores, history.shape[1], history)

    try:
        stepper: Any = Stepper(model, decoding, logits)
        arguments = {CACHE_NAME: cache, "use_cache": True}
        return GenerationMixin._beam_search(stepper, input_ids, process, criteria, config, **arguments)
    finally:
        decoding.close(decoding.steps)


class Stepper(StandIn):
    """`Decoding` keeps the positions and the mask, so a step's only input is its tokens."""

    def __init__(self, model: Any, decoding: Decoding, first_logits: Tensor) -> None:
        super().__init__(model)
        self._decoding, self._first_logits = decoding, first_logits

    def _prefill(self, *_: Any, **__: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self._first_logits[:, None])

    def prepare_inputs_for_generation(self, sequences: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"tokens": sequences[:, -1].contiguous()}

    def __call__(self, tokens: Tensor, **_: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self._decoding.step(tokens)[:, None])

    def _update_model_kwargs_for_generation(self, _: Any, arguments: dict[str, Any], **__: Any) -> dict[str, Any]:
        return arguments

    def _get_top_k_continuations(self, accumulated_log_probs: Tensor, **options: Any) -> tuple[Tensor, ...]:
        """Torch's top-k is not vectorised, so it gets a vocabulary of only the tokens that may win."""
        scores, stock = accumulated_log_probs, self.model._get_top_k_continuations
        beams = scores.view(len(scores), options["num_beams"], -1)
        if options["do_sample"] or (shortlist := _shortlist(beams, options["beams_to_keep"])) is None:
            return stock(accumulated_log_probs=scores, **options)
        tokens, scores = shortlist
        options["vocab_size"] = tokens.shape[1]  # which transformers 5.17 takes
        best, sequences, origins = stock(accumulated_log_probs=scores, **options)
        newest = sequences[:, :, options["cur_len"]]
        newest.copy_(tokens.gather(1, newest))
        return best, sequences, origins


def _shortlist(scores: Tensor, count: int) -> tuple[Tensor, Tensor] | None:
    """Of [prompts, beams, vocabulary]: tokens that hold each prompt's `count` best scores, and all their scores, flat.

    There is none if those scores tie, since torch's choice then depends on where they lie.
    """
    if not scores.is_cpu or scores.shape[2] <= count:
        return None
    values = scores.numpy()
    tokens = np.argpartition(values.max(1), -count - 1)[:, -count - 1 :]
    kept = np.take_along_axis(values, tokens[:, None], 2).reshape(len(values), -1)
    ranked = np.sort(kept)[:, -count - 1 :]
    return (torch.from_numpy(tokens), torch.from_numpy(kept)) if (ranked[:, 1:] > ranked[:, :-1]).all() else None
