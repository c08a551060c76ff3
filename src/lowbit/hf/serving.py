"""What a server needs of a model: its engine, a prompt's embeddings, and `generate` for what the engine cannot run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import backends
from lowbit.engine import Predictor, Sequence, Span
from lowbit.engine.batcher import Job
from lowbit.engine.sampling import choose
from lowbit.hf import forward
from lowbit.hf.families import Unsupported
from lowbit.hf.generation import LowBitGeneration
from lowbit.hf.inspection import report
from lowbit.hf.speculation import predictor_of
from lowbit.hf.subclasses import fast_stacks

TOLERANCE = 0.02  # of relative error in the logits; bfloat16 alone gives 0.004


@torch.no_grad()
def predictor_for(model: Any) -> Predictor:
    """Raises `Unsupported` unless the model is its table, one recorded stack and its head, with nothing in between."""
    if reason := report(model).reason:
        raise Unsupported(reason)
    stack, *others = fast_stacks(model)
    if others or model.config.is_encoder_decoder:
        raise Unsupported("the model has several stacks")
    predictor = predictor_of(model, stack.lowbit_fast_path.engine(stack))
    if not predictor.engine.has_head:
        ids = torch.arange(5, 13, device=model.device)
        ours = predictor.logits([Span(Sequence(predictor.engine.pool), list(range(len(ids))))], ids)[0]
        theirs = model(input_ids=ids[None]).logits[0, -1]
        if ours.shape != theirs.shape or not (ours - theirs).norm() <= TOLERANCE * theirs.norm():
            raise Unsupported("the model does more to its logits than apply its head")
    return predictor


class Reached(Exception):
    """Carries the stack's arguments out of the model's `forward`."""


def _stop(stack: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    raise Reached(dict(zip(stack.positional_names, args), **kwargs))


def embed_prompt(model: Any, inputs: dict[str, Any]) -> Tensor:
    """[tokens, width]: what a vision-language model gives its decoder, if that is all that it gives it."""
    with fast_stacks(model)[0].register_forward_pre_hook(_stop, with_kwargs=True):  # type: ignore[attr-defined]
        try:
            model(**_placed(model, inputs))
        except Reached as reached:
            (given,) = reached.args
    embeddings, mask, positions = (given.get(name) for name in ("inputs_embeds", "attention_mask", "position_ids"))
    length = inputs["input_ids"].shape[1]
    if (
        any(
            name not in forward.UNDERSTOOD and value is not None and value is not False for name, value in given.items()
        )
        or embeddings is None
        or embeddings.shape[1] != length
        or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
        or not (positions is None or positions.tolist() == [list(range(length))])
    ):
        raise Unsupported("its images bring their own attention mask or positions")
    return embeddings[0]


def embedded_length(config: Any, ids: list[int]) -> int:
    """How many of a prompt's leading tokens may stand for pixels."""
    mark = getattr(config, "image_token_id", None)
    ends = (place + 1 for place, token in enumerate(ids) if token < 0 or token == mark)
    return min(max(ends, default=len(ids)), len(ids) - 1)


def generate_alone(model: Any, job: Job, inputs: dict[str, Any], between_tokens: Callable[[], object]) -> None:
    """Run a job through `model.generate`, which is made to take the tokens of the job's own chooser."""
    backend = backends.for_device(model.device)

    def force(history: Tensor, logits: Tensor) -> Tensor:
        if not job.is_over:  # on an accelerator, `generate` may notice that a step late
            ((token, logprobs),) = choose([job.chooser], logits.clone(), backend).read()
            job.tokens.append(token)
            job.is_over = not job.goes_on_after(token, logprobs)
            between_tokens()
        return torch.full_like(logits, -torch.inf).index_fill_(1, backend.upload(job.tokens[-1:]), 0)

    ids = torch.tensor([job.tokens], device="cpu")
    options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "eos_token_id": None}
    try:
        model.generate(
            **_placed(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | inputs),
            max_new_tokens=job.limit - len(job.tokens),
            logits_processor=[force],
            stopping_criteria=[lambda history, _: history.new_full((1,), job.is_over, dtype=torch.bool)],
            **options | ({"lookahead": 0} if isinstance(model, LowBitGeneration) else {}),
        )
    except Exception as error:
        job.error = error
    job.is_over = True


def _placed(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None) if isinstance(x, Tensor) else x
        for name, x in inputs.items()
    }
