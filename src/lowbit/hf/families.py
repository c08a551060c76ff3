"""Read the decoder stacks that the fast path covers into a `Decoder`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.backends.operations import Activation, Attention, Linear, Norm, Rotary
from lowbit.backends.reference import ACTIVATIONS
from lowbit.engine import Decoder, Layer
from lowbit.formats import pad_columns
from lowbit.hf.packed import packed

STATIC_ROTARY = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the length
MAX_HEAD_DIM = 256


class Unsupported(Exception):
    """Says why the general tier has to run instead."""


@dataclass(frozen=True)
class Family:
    layers: str  # the attribute that lists them
    read: Callable[[Any], Decoder]
    stacks: tuple[tuple[str, ...], ...] = ()  # within a layer, the linear layers that read the same input


def family_of(module: nn.Module) -> Family | None:
    """The family of a bare decoder stack, such as `LlamaModel`. Remote code that borrows such a name has none."""
    cls = type(module)
    return FAMILIES.get(cls.__name__) if cls.__module__.startswith("transformers.models.") else None


def decoder_stacks(model: nn.Module) -> Iterator[tuple[Any, Family]]:
    return ((module, family) for module in model.modules() if (family := family_of(module)))


def shared_inputs(model: nn.Module) -> Iterator[list[nn.Module]]:
    for stack, family in decoder_stacks(model):
        for layer in getattr(stack, family.layers):
            yield from ([layer.get_submodule(path) for path in paths] for paths in family.stacks)


def read_linear(*modules: Any) -> Linear:
    """The modules, which must be exactly the parts of one matrix, as one linear layer."""
    weights = [packed(module) for module in modules]
    for module, weight in zip(modules, weights):
        if weight is None or not type(module).__module__.startswith(("torch.nn.", "transformers.")):
            raise Unsupported(f"a {type(module).__name__} in the decoder is unconverted, or wrapped by an adapter")
    assert weights[0] is not None
    storage = weights[0].storage
    if [(w.storage, *w.part_indices) for w in weights if w] != [(storage, part) for part in range(len(storage.parts))]:
        raise Unsupported("layers that read the same input were converted apart")
    matrix = storage.matrix
    if all(module.bias is None for module in modules):
        return Linear(matrix)
    zeros = (torch.zeros(rows, device=matrix.device) for rows in matrix.parts)
    biases = [_floats(zero if module.bias is None else module.bias) for module, zero in zip(modules, zeros)]
    return Linear(matrix, biases[0] if len(biases) == 1 else torch.cat(biases))


def _floats(tensor: Tensor) -> Tensor:
    return pad_columns(tensor.detach().float()).contiguous()


def _norm(module: Any) -> Norm:
    if not hasattr(module, "weight") or not type(module).__name__.endswith(("RMSNorm", "LayerNorm")):
        raise Unsupported(f"the norm {type(module).__name__} has no kernel")
    weight = _floats(module.weight)
    if isinstance(module, nn.LayerNorm):
        bias = torch.zeros_like(weight) if module.bias is None else _floats(module.bias)
        return Norm(len(module.weight), module.eps, weight, bias, centred=True)
    return Norm(
        len(module.weight), module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps, weight
    )


def _activation(module: nn.Module) -> Activation:
    """Known by what it computes."""
    x = torch.tensor([-30.0, -4, -2.5, -1, -0.3, 0.5, 2, 3, 30], dtype=torch.float32, device="cpu")
    for name, function in ACTIVATIONS.items():
        if not list(module.parameters()) and torch.allclose(module.forward(x.clone()), function(x), rtol=0, atol=2e-5):
            return name
    raise Unsupported(f"the activation {type(module).__name__} has no kernel")


def _checked(attention: Attention) -> Attention:
    if attention.head_dim > MAX_HEAD_DIM or attention.head_dim % 2 or attention.heads % attention.kv_heads:
        raise Unsupported(f"attention with {attention.heads} heads of {attention.head_dim} has no kernel")
    return attention


def _read_llama(stack: Any) -> Decoder:
    config, embedding = stack.config, stack.rotary_emb
    if embedding.rope_type not in STATIC_ROTARY:
        raise Unsupported(f"the rotary type {embedding.rope_type!r} changes with the length")
    rotary = Rotary(embedding.inv_freq.float().contiguous(), float(embedding.attention_scaling))

    def read_layer(layer: Any) -> Layer:
        heads, mlp = layer.self_attn, layer.mlp
        qkv, size = read_linear(heads.q_proj, heads.k_proj, heads.v_proj), heads.head_dim
        if 2 * len(rotary.frequencies) != size:
            raise Unsupported("the rotary embedding does not span the head")
        # Qwen keeps the window per layer, Mistral in the config, and Llama ignores one that is there.
        window = config.sliding_window if config.model_type == "mistral" else getattr(heads, "sliding_window", None)
        norms = [_norm(heads.q_norm), _norm(heads.k_norm)] if hasattr(heads, "q_norm") else []
        counts = (rows // size for rows in qkv.matrix.parts[:2])
        attention = Attention(*counts, size, *qkv.matrix.starts[1:3], heads.scaling, window, rotary, *norms)  # type: ignore[arg-type, call-arg]
        return Layer(
            _norm(layer.input_layernorm),
            qkv,
            _checked(attention),
            read_linear(heads.o_proj),
            _norm(layer.post_attention_layernorm),
            replace(read_linear(mlp.gate_proj, mlp.up_proj), activation=_activation(mlp.act_fn), gated=True),
            read_linear(mlp.down_proj),
        )

    layers = tuple(map(read_layer, stack.layers[: config.num_hidden_layers]))
    return Decoder(config.hidden_size, layers, _norm(stack.norm))


def _read_gpt2(stack: Any) -> Decoder:
    config, width = stack.config, stack.config.hidden_size
    if config.add_cross_attention:
        raise Unsupported("the layers have cross-attention")

    def read_layer(index: int, layer: Any) -> Layer:
        heads = layer.attn
        scale = heads.head_dim**-0.5 if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return Layer(
            _norm(layer.ln_1),
            read_linear(heads.c_attn),
            _checked(Attention(heads.num_heads, heads.num_heads, heads.head_dim, width, 2 * width, scale)),
            read_linear(heads.c_proj),
            _norm(layer.ln_2),
            replace(read_linear(layer.mlp.c_fc), activation=_activation(layer.mlp.act)),
            read_linear(layer.mlp.c_proj),
        )

    layers = tuple(read_layer(index, layer) for index, layer in enumerate(stack.h))
    return Decoder(width, layers, _norm(stack.ln_f), position_table=_floats(stack.wpe.weight))


_LLAMA = Family(
    "layers",
    _read_llama,
    (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")),
)
FAMILIES = {
    "LlamaModel": _LLAMA,
    "MistralModel": _LLAMA,
    "Qwen2Model": _LLAMA,
    "Qwen3Model": _LLAMA,
    "GPT2Model": Family("h", _read_gpt2),
}
