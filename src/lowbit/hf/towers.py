"""Run the layers of a CLIP or SigLIP tower on the CPU's kernels: attention, norms and activations included.

A layer does so much work a call that its step is recorded afresh each time. So nothing can go stale, and no buffer
outlives the call. On a GPU, torch's own attention is fast, and the stock modules run.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.backends import Backend
from lowbit.backends.operations import Attention, Batch
from lowbit.engine import Decoder, Layer, Sequence
from lowbit.engine.cache import BlockPool
from lowbit.hf import probe
from lowbit.hf.families import Unsupported, read_activation, read_linear, read_norm
from lowbit.hf.families.family import check_heads
from lowbit.hf.fast_path import Watch
from lowbit.hf.packed import packed

PARTS = {
    "": {"layer_norm1", "self_attn", "layer_norm2", "mlp"},
    "self_attn": {"q_proj", "k_proj", "v_proj", "out_proj"},
    "mlp": {"fc1", "activation_fn", "fc2"},
}
STEP_TOKENS = 1024  # smaller tiles share a step


def layers(model: nn.Module) -> Iterator[Any]:
    """The layers that are built like CLIP's, whatever their class."""
    for module in model.modules():
        if (
            type(module).__module__.startswith("transformers.models.")
            and all(set(module.get_submodule(path)._modules) == names for path, names in PARTS.items())
            and list(inspect.signature(module.forward).parameters)[:2] == ["hidden_states", "attention_mask"]
            and hasattr(getattr(module.self_attn, "config", None), "patch_size")
        ):
            yield module


def shared_inputs(layer: Any) -> list[nn.Module]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


class TowerPath:
    """Stands in for one layer's `forward` where it can."""

    def __init__(self) -> None:
        self._is_checked = False
        self.fallbacks: Counter[str] = Counter()  # calls that went to the stock modules, by reason

    @torch.compiler.disable
    def forward(
        self, layer: Any, stock: Callable, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if hidden_states.is_cpu and hidden_states.numel():
            try:
                _check_call(layer, hidden_states, attention_mask, dict(enumerate(args)) | kwargs)
                decoder, backend = _read(layer, hidden_states.shape[-1])
                if not self._is_checked:
                    _probe(decoder, backend, stock, hidden_states[:1, : probe.TOKENS])
                    self._is_checked = True
                return _run(decoder, backend, hidden_states)
            except Unsupported as reason:
                self.fallbacks[str(reason)] += 1
        return stock(hidden_states, attention_mask, *args, **kwargs)


def notes(model: nn.Module) -> list[str]:
    paths = [path for module in model.modules() for path in vars(module).values() if isinstance(path, TowerPath)]
    counts = sum((path.fallbacks for path in paths), Counter[str]())
    return [f"fell back {count} x in the layers of a vision tower: {reason}" for reason, count in counts.items()]


def _check_call(layer: Any, x: Tensor, mask: Any, others: dict) -> None:
    Watch(layer, []).check_undisturbed()
    if layer.training or (x.requires_grad and torch.is_grad_enabled()):
        raise Unsupported("the model is training, or the input needs gradients")
    # Only eager attention has maps, and transformers collects them with a hook.
    if layer.self_attn._forward_hooks and layer.self_attn.config._attn_implementation == "eager":
        raise Unsupported("attention maps may be wanted")
    if x.ndim != 3 or not (mask is None or (mask.all() if mask.dtype == torch.bool else not mask.any())):
        raise Unsupported("some patches are masked")
    for name, value in others.items():
        if value is not None and value is not False and name not in ("return_dict", "output_hidden_states"):
            raise Unsupported(f"the call asked for {name}")


def _read(layer: Any, width: int) -> tuple[Decoder, Backend]:
    try:
        heads, mlp = layer.self_attn, layer.mlp
        qkv, size = read_linear(*shared_inputs(layer)), heads.head_dim
        counts = [rows // size for rows in qkv.matrix.parts[:2]]
        check_heads(counts[0], counts[1], size)
        described = Layer(
            read_norm(layer.layer_norm1),
            qkv,
            Attention(*counts, size, *qkv.matrix.starts[1:3], size**-0.5),  # type: ignore[arg-type, call-arg]
            read_linear(heads.out_proj),
            read_norm(layer.layer_norm2),
            replace(read_linear(mlp.fc1), activation=read_activation(mlp.activation_fn)),
            read_linear(mlp.fc2),
        )
        decoder = Decoder(width, (described,))
    except (AttributeError, ValueError) as error:
        raise Unsupported(f"a module has been replaced ({error})") from error
    backend, *others = {weight.storage.backend for module in layer.modules() if (weight := packed(module))}
    if others or backend.device.type != "cpu":
        raise Unsupported("its weights are not all on the CPU")
    return decoder, backend


def _probe(decoder: Decoder, backend: Backend, stock: Callable, x: Tensor) -> None:
    expected = stock(x, None)
    if not isinstance(expected, Tensor):
        raise Unsupported("a layer returns more than its hidden states")
    allowed = probe.TOLERANCE * (expected - x).float().norm() + 2 * torch.finfo(x.dtype).eps * x.float().norm()
    if not (_run(decoder, backend, x) - expected).float().norm() <= allowed:
        raise Unsupported("a layer does not compute what its description says")


def _run(decoder: Decoder, backend: Backend, x: Tensor) -> Tensor:
    """Each tile of [tiles, length, width] is a sequence whose tokens all see all of it."""
    length, pool = x.shape[1], BlockPool(backend, decoder.cache_shape)
    sequences = [Sequence(pool) for _ in range(min(len(x), max(1, STEP_TOKENS // length)))]
    for sequence in sequences:
        sequence.reserve(length)
    result = x.new_empty(x.shape)
    program = backend.record(decoder.hidden_step, decoder.width, decoder.cache_shape, len(sequences) * length)
    for tiles, out in zip(x.detach().split(len(sequences)), result.split(len(sequences))):
        tokens, slots = len(tiles) * length, [*range(length)] * len(tiles)
        tables = [sequence.table for sequence in sequences[: len(tiles)]]
        batch = Batch(slots, slots, [length] * tokens, [*range(0, tokens + 1, length)], tables, [*range(tokens)])
        out.copy_(program(batch, tiles.flatten(0, 1)).view_as(out))
    return result
