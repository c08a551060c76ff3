"""From tokens to logits, whichever of the table and the head the recorded step includes."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lowbit.engine.runner import Engine, Span


@dataclass(frozen=True)
class Predictor:
    engine: Engine
    vocabulary: int
    embed: Callable[[Tensor], Tensor]  # the model's own modules
    head: Callable[[Tensor], Tensor]

    @property
    def positions(self) -> int:
        """How many positions the engine can run."""
        return self.engine.decoder.positions

    def logits(self, spans: list[Span], tokens: Tensor, take: Callable[[Tensor], Tensor] = Tensor.clone) -> Tensor:
        """As `Engine.logits`."""
        engine = self.engine
        if engine.has_head:
            return engine.logits(spans, tokens if engine.decoder.embedding else self.embed(tokens), take)
        return take(self.head(engine.hidden_states(spans, self.embed(tokens), last_only=True)).float())

    def prefill(self, spans: list[Span], embeddings: Tensor) -> None:
        """Only fill the cache. Without the head, a step takes more tokens."""
        self.engine.hidden_states(spans, embeddings, last_only=True)
