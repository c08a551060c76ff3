"""The fast tier: a decoder's description, its step, and the paged cache that the step runs over."""

from lowbit.engine.cache import BlockPool, Sequence
from lowbit.engine.decoder import Decoder, Layer
from lowbit.engine.predictor import Predictor
from lowbit.engine.runner import Engine, Span

__all__ = ["BlockPool", "Decoder", "Engine", "Layer", "Predictor", "Sequence", "Span"]
