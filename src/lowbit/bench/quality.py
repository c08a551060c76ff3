"""How far a model's predictions on a text are from its float32 original's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Quality(NamedTuple):
    weight_bytes: int
    perplexity: float
    divergence: float  # mean KL from the original
    agreement: float  # how often the likeliest token is the original's
    last_token_accuracy: float | None


class Sample(NamedTuple):
    windows: Tensor  # [count, length]; the second half of each is scored
    passages: list[list[int]]  # the last token of each is predicted

    @staticmethod
    def of(text: str, tokenizer: Any, windows: int, length: int, passages: int) -> "Sample":
        """Windows spread evenly over the text. A passage is a line of 20 words or more, cut after its last word."""
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
        if len(ids) < length:
            raise ValueError(
                f"The text has {len(ids)} tokens, and a window needs {length}. Give more text, or a smaller --window."
            )
        lines = [line.strip().rstrip(".!?\"' ") for line in text.splitlines() if len(line.split()) >= 20]
        chosen = [tokenizer(line, verbose=False).input_ids[-length:] for line in _spread(lines, passages)]
        return Sample(
            torch.stack(_spread(ids.unfold(0, length, length).unbind(), windows)), [p for p in chosen if len(p) > 1]
        )


def _spread(items: Sequence, count: int) -> list:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def compare(sample: Sample, loaders: Sequence[Callable[[], Any]], size: Callable[[Any], int]) -> Iterator[Quality]:
    """The quality of each model, of which the first is the original. Only one is in memory at a time."""
    half = sample.windows.shape[1] // 2
    originals: list[Tensor] = []
    for load in loaders:
        model, scores = load(), []
        with torch.no_grad():
            for index, window in enumerate(sample.windows):
                ours = model(window[None].to(model.device)).logits[0, half - 1 : -1].float().log_softmax(-1).cpu()
                if index == len(originals):
                    originals.append(ours)
                original, loss = originals[index], -ours.gather(1, window[half:, None]).mean()
                divergence = (original.exp() * (original - ours)).sum(-1).mean()
                scores.append([loss, divergence, (ours.argmax(-1) == original.argmax(-1)).float().mean()])
            hits = [
                model(torch.tensor([ids[:-1]], device=model.device)).logits[0, -1].argmax().item() == ids[-1]
                for ids in sample.passages
            ]
        loss, divergence, agreement = torch.tensor(scores).mean(0)
        weight_bytes, model = size(model), None
        yield Quality(
            weight_bytes,
            loss.exp().item(),
            divergence.item(),
            agreement.item(),
            sum(hits) / len(hits) if hits else None,
        )
