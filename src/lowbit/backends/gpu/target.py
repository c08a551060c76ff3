"""What a GPU can do, and so which form of the kernels it gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton


class Launch(NamedTuple):
    kernel: Any  # compiled
    grid: tuple[int, ...]
    arguments: list[Any]

    def raw_arguments(self, stream: int) -> list[Any]:
        """For `kernel.run`, as Triton itself calls it, but without profiling hooks."""
        kernel, hooks = self.kernel, [None] * 3
        return [*(*self.grid, 1, 1)[:3], stream, kernel.function, kernel.packed_metadata, *hooks, *self.arguments]


@dataclass(frozen=True)
class Target:
    name: str
    ptx: bool = False  # NVIDIA's inline assembly
    overlap: bool = False  # dependent launch
    is_hopper: bool = False  # the tile table was measured and checked on this generation
    processors: int = 64
    is_interpreted: bool = False
    only_compiles: bool = False
    log: list[Launch] | None = None  # gains each launch

    @staticmethod
    def of(device: torch.device) -> "Target":
        properties = torch.get_device_module(device).get_device_properties(device)
        if device.type != "cuda" or torch.version.hip:
            return Target(f"{properties.name}, portable form")
        return Target.nvidia(properties.name, properties.major, properties.multi_processor_count)

    @staticmethod
    def nvidia(name: str, generation: int, processors: int) -> "Target":
        return Target(name, ptx=True, overlap=generation >= 9, is_hopper=generation == 9, processors=processors)

    def launcher(self, kernel: triton.JITFunction, *grid: int) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            kwargs |= {"OVERLAP": self.overlap} | ({"launch_pdl": True} if self.overlap else {})
            compiled = kernel.run(*args, grid=grid, warmup=self.only_compiles, **kwargs)
            if self.log is not None:
                named = (kwargs[name] for name in kernel.arg_names[len(args) :])
                self.log.append(Launch(compiled, grid, [*args, *named]))

        return launch
