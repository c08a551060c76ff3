"""A GGUF file's tensors, named and arranged as transformers has them."""

import re
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lowbit.hf.imported import gguf_blocks
from lowbit.hf.imported.gguf_config import ROTARY_TENSORS, architecture
from lowbit.hf.imported.gguf_file import FLOATS, GgufFile
from lowbit.hf.mapped import Mapped
from lowbit.hf.stored import Piece, Stored

# The library's table of names knows experts only as separate layers. Tensors in one list are stacked by rows.
EXPERTS = {
    "experts.gate_up_proj": (["ffn_gate_up_exps"], ["ffn_gate_exps", "ffn_up_exps"]),
    "experts.down_proj": (["ffn_down_exps"],),
    "mlp.gate.weight": (["ffn_gate_inp"],),
    "router.weight": (["ffn_gate_inp"],),
}


@dataclass(frozen=True, eq=False)
class Reordered:
    source: Mapped
    order: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def __getitem__(self, rows: slice) -> Tensor:
        return self.source[self.order[rows]]


def state_dict(file: GgufFile, model: Any) -> dict[str, Tensor]:
    """`model` is a causal language model of the file's config. The two must have the same tensors."""
    kind, config = architecture(file.architecture), model.config
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
    table, unused = gguf.get_tensor_name_map(code, config.num_hidden_layers), set(file.tensors) - set(ROTARY_TENSORS)
    state = {}
    for name, wanted in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        sources = next((names for names in _sources(name, table) if unused.issuperset(names)), None)
        if sources is None:
            raise _mismatch(file, f"it has nothing for {name}")
        unused -= set(sources)
        is_paired = kind.pairs_rotary and re.search(r"\.attn_([qk])\.", sources[0])
        heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads}[is_paired[1]] if is_paired else 0
        try:
            first, *others = (_tensor(file, source, heads) for source in sources)
            tensor = torch.cat([first, *others], dim=-2) if others else first
        except RuntimeError as error:
            raise _mismatch(file, f"{sources[0]} has the wrong shape") from error
        if tensor.ndim == 2 and isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D):
            tensor = tensor.mT
        if tensor.shape != wanted.shape and (1, *tensor.shape) != wanted.shape:
            raise _mismatch(file, f"{sources[0]} is {list(tensor.shape)}, and {list(wanted.shape)} is needed")
        if name.endswith("norm.weight"):
            tensor = tensor - kind.norm_shift
        state[name] = tensor if tensor.shape == wanted.shape else tensor[None]
    if unused:
        raise _mismatch(file, f"that has no place for {min(unused)}")
    return state


def _sources(name: str, table: gguf.TensorNameMap) -> list[list[str]]:
    for ending, choices in EXPERTS.items():
        if name.endswith(ending):
            return [[f"blk.{name.split('.')[2]}.{part}.weight" for part in parts] for parts in choices]
    found = table.get_name(name, (".weight", ".bias")) or table.get_name(name.partition(".")[2], (".weight", ".bias"))
    return [[found]] if found else []


def _tensor(file: GgufFile, name: str, paired_heads: int) -> Tensor:
    mapped, kind = file.tensors[name], file.types[name]
    if len(mapped.shape) == 3:
        return torch.stack([_stored(matrix, kind) for matrix in mapped.unbind()])
    rows: Piece = mapped
    if paired_heads:
        rows = Reordered(mapped, torch.arange(mapped.shape[0]).view(paired_heads, -1, 2).mT.flatten())
    return _stored(rows, kind) if len(mapped.shape) == 2 else rows[:].clone()


def _stored(raw: Piece, kind: gguf.GGMLQuantizationType) -> Tensor:
    if kind in FLOATS:
        return Stored.of(raw, FLOATS[kind])
    return Stored.of(gguf_blocks.quantized(kind, raw), torch.float32)


def _mismatch(file: GgufFile, detail: str) -> ValueError:
    return ValueError(f"{file.path} does not fit the {file.architecture} model that its metadata describes: {detail}.")
