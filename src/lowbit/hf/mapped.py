"""Find the tensors in safetensors and PyTorch files, without reading them."""

import json
import math
import mmap
import pickle
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from lowbit.hf.stored import Stored

NARROW = 16  # a 3-D tensor with a side this short is a convolution's, and not a stack of matrices


@dataclass(frozen=True)
class Mapped:
    """A tensor in a file. Each use maps it anew, and its pages leave memory with the result.

    One mapping of the whole file would keep every page that was read, and fails for a file larger than memory.
    """

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]

    @staticmethod
    def contiguous(path: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> "Mapped":
        return Mapped(path, offset, shape, dtype, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    def tensor(self) -> Tensor:
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        count = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            size = lead + count * self.dtype.itemsize
            region = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=self.offset - lead)
        flat = torch.frombuffer(region, dtype=self.dtype, count=count, offset=lead)
        return (flat.clone() if lead % self.dtype.itemsize else flat).as_strided(self.shape, self.strides)

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor()[index]

    def unbind(self) -> list["Mapped"]:
        step = self.strides[0] * self.dtype.itemsize
        first = replace(self, shape=self.shape[1:], strides=self.strides[1:])
        return [replace(first, offset=self.offset + index * step) for index in range(self.shape[0])]


Found = dict[str, Mapped | Tensor]


def for_loading(found: Mapped | Tensor) -> Tensor:
    """Float matrices stay in the file. The rest is small, and is read now."""
    if isinstance(found, Tensor):
        return found
    if found.dtype.is_floating_point and found.dtype.itemsize > 1 and 0 not in found.shape:
        if len(found.shape) == 2:
            return Stored.of(found, found.dtype)
        if len(found.shape) == 3 and min(found.shape[1:]) > NARROW:
            return torch.stack([Stored.of(matrix, found.dtype) for matrix in found.unbind()])
    return found.tensor().clone()


def tensors_in(path: Path) -> Found:
    try:
        return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors, and loading it could run code.") from error
    except (SafetensorError, RuntimeError, EOFError, KeyError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({cause}). Download or copy it again.")


def _safetensors(path: Path) -> Found:
    with safe_open(path, "numpy") as checked, path.open("rb") as file:  # the library does not tell offsets
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries, start = {name: header[name] for name in checked.keys()}, file.tell()  # noqa: SIM118
    return {
        name: Mapped.contiguous(path, start + x["data_offsets"][0], tuple(x["shape"]), str_to_torch_dtype[x["dtype"]])
        for name, x in entries.items()
    }


def _pickled(path: Path) -> Found:
    if not zipfile.is_zipfile(path):  # torch's format from before 2020 cannot be mapped
        return torch.load(path, "cpu", weights_only=True)

    def mapped(x: Any) -> Mapped:
        offset = x.untyped_storage()._checkpoint_offset + x.storage_offset() * x.itemsize
        return Mapped(path, offset, tuple(x.shape), x.dtype, x.stride())

    return {name: mapped(x) for name, x in torch.load(path, "meta", weights_only=True).items() if isinstance(x, Tensor)}
