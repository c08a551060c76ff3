"""A GGUF file's metadata, and where its tensors lie."""

import os
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from lowbit.hf.imported import gguf_blocks
from lowbit.hf.mapped import Mapped, damaged
from lowbit.hf.origin import Origin

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
LONG_LIST = 1024


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]  # without the vocabulary
    tensors: dict[str, Mapped]  # floats, or the bytes of each row
    types: dict[str, Type]

    @staticmethod
    def open(origin: Origin, file: str) -> "GgufFile":
        """A model that is split over several files may be named by any of them."""
        split = SPLIT.fullmatch(file)
        names = [f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf" for i in range(int(split[2]))] if split else [file]
        first, *others = (_read(origin.locate(name)) for name in names or [file])
        for other in others:
            first.tensors.update(other.tensors)
            first.types.update(other.types)
        return first

    @property
    def architecture(self) -> str:
        return self.metadata.get("general.architecture", "")

    @property
    def is_quantized(self) -> bool:
        return any(kind not in FLOATS for kind in self.types.values())


def named(name: str | os.PathLike, file: str | os.PathLike | None) -> tuple[str, str | None]:
    """A folder or repository, and the GGUF file in it. `name` may be that file's own path."""
    name, file = os.fspath(name), None if file is None else os.fspath(file)
    is_file = file is None and name.lower().endswith(".gguf") and not os.path.isdir(name)
    path = os.path.abspath(name) if is_file else file
    if path is None or not os.path.isabs(path):
        return name, file
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {path!r}. For one on the hub, give its repository and gguf_file.")
    return os.path.split(path)


def tokenizer(path: str | os.PathLike) -> Any:
    folder, file = os.path.split(os.path.abspath(path))
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder, gguf_file=file)


def remote_architecture(origin: Origin, file: str) -> str | None:
    """What the first bytes of a file on the hub say, if it has not been downloaded and they can be had."""
    hub, path = origin.hub, "/".join(filter(None, [origin.hub["subfolder"], file]))
    with suppress(Exception):  # the download will meet the same trouble, and name it
        if Path(origin.name).is_dir() or hub["local_files_only"] or huggingface_hub.is_offline_mode():
            return None
        if huggingface_hub.try_to_load_from_cache(origin.name, path, hub["cache_dir"], hub["revision"]):
            return None
        files = huggingface_hub.HfFileSystem(token=hub["token"])
        with files.open(f"{origin.name}/{path}", revision=hub["revision"], block_size=4096) as opened:
            after = opened.read(4096).partition(b"general.architecture")[2]
        return after[12:][: struct.unpack_from("<IQ", after)[1]].decode()
    return None


class _Reader(gguf.GGUFReader):
    def _get_field_parts(self, offset: int, raw_type: int) -> Any:
        """Step over the vocabulary, of which the library would make some 500,000 arrays in several seconds."""
        data = self.data.data
        kind, count = struct.unpack_from("<IQ", data, offset) if raw_type == GGUFValueType.ARRAY else (0, 0)
        if count < LONG_LIST:
            return super()._get_field_parts(offset, raw_type)
        if kind != GGUFValueType.STRING:
            return 12 + count * self.gguf_scalar_to_np[kind]().itemsize, [], [], []
        end = offset + 12
        for _ in range(count):
            end += 8 + struct.unpack_from("<Q", data, end)[0]
        return end - offset, [], [], []


def _read(path: Path) -> GgufFile:
    with path.open("rb") as file:
        magic, version = file.read(4), file.read(4)
    if magic != b"GGUF":
        raise ValueError(f"{path} is not a GGUF file. If it is a Git LFS pointer, download the file itself.")
    if version[:2] == bytes(2):
        raise ValueError(f"{path} is a big-endian GGUF file. Use the little-endian one.")
    try:
        reader = _Reader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items() if field.types}
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise ValueError(f"{path} holds a tensor type that the gguf library lacks ({error}).") from error
        raise damaged(path, error) from error
    types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    for kind in set(types.values()) - set(FLOATS):
        if not gguf_blocks.is_readable(kind):
            raise ValueError(f"{path} holds {kind.name} tensors, which lowbit cannot read. Use another of its files.")
    tensors = {}
    for tensor in reader.tensors:
        dtype = FLOATS.get(tensor.tensor_type, torch.uint8)
        shape = tensor.data.shape if dtype == torch.uint8 else tuple(tensor.shape[::-1].tolist())
        tensors[tensor.name] = Mapped.contiguous(path, tensor.data_offset, shape, dtype)
    return GgufFile(path, metadata, tensors, types)
