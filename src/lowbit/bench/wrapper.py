"""ipex-llm's wrapper that times each `generate`."""

from typing import Any

from torch import Tensor

from lowbit.bench.stopwatch import Stopwatch
from lowbit.bench.suite import peak_on_device, peak_resident


class BenchmarkWrapper:
    """Stands for `model`, and holds the costs of its last `generate`.

    Attributes:
        first_cost: Seconds until the first new token.
        rest_cost_mean: Seconds for each later token, or 0 if there was none.
        peak_memory: The most GiB in use so far: on the model's accelerator, or else in this process.
    """

    def __init__(self, model: Any, do_print: bool = False, verbose: bool = False) -> None:
        self.model, self._prints = model, do_print or verbose
        self.first_cost = self.rest_cost_mean = self.peak_memory = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("model"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Any:
        beams = [
            kwargs.get("num_beams"),
            *(x and x.num_beams for x in (generation_config, self.model.generation_config)),
        ]
        watch = Stopwatch(kwargs.get("streamer"))
        if next(filter(None, beams), 1) == 1:
            kwargs["streamer"] = watch
        else:  # beam search takes no streamer

            def tick(ids: Tensor, scores: Tensor) -> Tensor:
                if not watch.prompt_tokens:
                    watch.put(ids)
                watch.put(ids[:, -1])
                return scores

            kwargs["logits_processor"] = [*(kwargs.get("logits_processor") or ()), tick]
        output = self.model.generate(inputs, generation_config, **kwargs)
        self.first_cost, self.rest_cost_mean = watch.first_token_seconds, watch.step_seconds
        self.peak_memory = (peak_on_device(self.model.device) or peak_resident()) / 2**30
        if self._prints:
            print(
                f"First token {self.first_cost:.4f} s, each later one {self.rest_cost_mean:.4f} s, "
                f"peak memory {self.peak_memory:.2f} GiB"
            )
        return output
