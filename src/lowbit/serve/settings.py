"""A server's limits. The command line reads its options and their help from here, so this imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Any


def _option(default: Any, summary: str, lowest: float = 1) -> Any:
    return field(default=default, metadata={"help": summary, "lowest": lowest})


@dataclass(frozen=True)
class Settings:
    max_running: int = _option(64, "answers that are written at once")
    max_queue: int = _option(512, "answers that may wait beyond those", 0)
    max_body_mb: float = _option(32.0, "the largest request, in MiB", 0.001)
    max_images: int = _option(8, "images in one request", 0)
    max_pixels: int = _option(32_000_000, "pixels of one request's images together")
    cache_gb: float = _option(0.0, "the KV cache's size in GiB; 0 goes by the free memory", 0)
    prefill_tokens: int = _option(0, "prompt tokens in one step; 0 means 256 on a CPU and 2,048 on a GPU", 0)
    lookahead: int | None = _option(None, "the longest draft; 0 turns drafts off (default: 7 on a CPU, 15 on a GPU)", 0)
    prefix_reuse: bool = _option(True, "keep the KV cache of earlier requests for later ones that start alike")
