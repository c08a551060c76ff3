"""Choose which weights of a model are converted, to what, and which are stacked together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lowbit import formats
from lowbit.formats import Format
from lowbit.hf import families, towers
from lowbit.hf.packed import dotted

# Stacks of experts that are not in transformers' common form, and whether they are stored as [columns, rows].
OTHER_EXPERTS = {"Llama4TextExperts": True, "JetMoeParallelExperts": False, "InklingSharedExperts": False}


@dataclass(frozen=True)
class Place:
    """Where a model keeps a weight."""

    path: str
    owner: nn.Module
    name: str
    flipped: bool  # stored as [columns, rows]

    @property
    def shape(self) -> tuple[int, ...]:
        """As [rows, columns], or a stack of those."""
        weight = getattr(self.owner, self.name)
        return tuple((weight.mT if self.flipped else weight).shape)

    @property
    def tensor_name(self) -> str:
        return dotted(self.path, self.name)

    @property
    def label(self) -> str:
        return self.path if self.name == "weight" and self.path else self.tensor_name


@dataclass(eq=False)
class Target:
    """A weight, with every place that is tied to it."""

    parameter: nn.Parameter
    places: list[Place] = field(default_factory=list)
    is_table: bool = False  # a head or an embedding
    keeps_values: bool = False  # it is converted only to run on the kernels

    @property
    def weight(self) -> Tensor:
        """As [rows, columns], or a stack of those."""
        return self.parameter.data.mT if self.places[0].flipped else self.parameter.data

    def format(self, body: Format | None) -> Format:
        if body is None or self.keeps_values:
            return formats.for_dtype(self.parameter.dtype)
        return formats.for_tables(body) if self.is_table else body


def candidates(model: nn.Module) -> Iterator[Place]:
    """The float weights of linear layers, experts and embeddings."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module._parameters.items():
            if parameter is None or not parameter.is_floating_point():
                continue
            if name == "weight" and parameter.ndim == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
                yield Place(path, module, name, isinstance(module, Conv1D))
            elif parameter.ndim == 3 and hasattr(module, "is_transposed"):  # transformers' common form of experts
                yield Place(path, module, name, bool(module.is_transposed))
            elif parameter.ndim == 3 and type(module).__name__ in OTHER_EXPERTS:
                yield Place(path, module, name, OTHER_EXPERTS[type(module).__name__])


def choose(model: nn.Module, skipped: Sequence[str]) -> list[list[Target]]:
    """The weights to convert. Those in one list read the same input, and will share a matrix."""
    uses: dict[int, int] = {}
    for _, module in model.named_modules(remove_duplicate=False):
        for parameter in module._parameters.values():
            uses[id(parameter)] = uses.get(id(parameter), 0) + 1

    embedding, heads = _input_embedding(model), _heads(model)
    tower_layers = list(towers.layers(model))
    # A skipped tower, with any projector under the same name, keeps its values but runs on the kernels.
    tower_paths = [path for path, module in model.named_modules() if module in tower_layers]
    skipped_towers = [part for part in skipped if any(part in f"{path}." for path in tower_paths)]
    found: dict[int, Target] = {}
    for place in candidates(model):
        parameter = place.owner._parameters[place.name]
        assert parameter is not None
        is_embedding = isinstance(place.owner, nn.Embedding)
        is_skipped = any(part in place.path for part in skipped)
        if (is_embedding and parameter is not embedding) or _stays_float(model, place):
            continue
        if is_skipped and not any(part in place.path for part in skipped_towers):
            continue
        target = found.setdefault(id(parameter), Target(parameter, keeps_values=is_skipped))
        target.places.append(place)
        target.is_table |= is_embedding or place.owner in heads

    # A weight that is tied to one that stays in float stays too.
    chosen = [
        target
        for key, target in found.items()
        if len(target.places) == uses[key]
        and len({place.flipped for place in target.places}) == 1
        and target.weight.numel() > 0
        and target.weight.shape[-1] <= formats.MAX_COLUMNS
    ]
    alone = {target.places[0].owner: target for target in chosen if len(target.places) == 1}
    sharing = [*families.shared_inputs(model), *map(towers.shared_inputs, tower_layers)]
    stacks = [[alone[module] for module in stack] for stack in sharing if all(module in alone for module in stack)]
    stacks = [stack for stack in stacks if len({target.keeps_values for target in stack}) == 1]
    stacked = {target for stack in stacks for target in stack}
    return stacks + [[target] for target in chosen if target not in stacked]


def _stays_float(model: nn.Module, place: Place) -> bool:
    parent = model
    for name in filter(None, place.path.split(".")):
        # A router's rounding would change which experts run. MultiheadAttention reads its layer's weight whole.
        is_router = "router" in name or (name.endswith("gate") and hasattr(parent, "experts"))
        if is_router or isinstance(parent, nn.MultiheadAttention):
            return True
        parent = parent.get_submodule(name)
    return getattr(place.owner, "max_norm", None) is not None


def _input_embedding(model: nn.Module) -> Tensor | None:
    try:
        return getattr(model.get_input_embeddings(), "weight", None) if isinstance(model, PreTrainedModel) else None
    except NotImplementedError:
        return None


def _heads(model: nn.Module) -> set[nn.Module]:
    """The modules outside a transformers model's body."""
    if not isinstance(model, PreTrainedModel):
        return set()
    inside = {m for child in model.children() if isinstance(child, PreTrainedModel) for m in child.modules()}
    outside = set(model.modules()) - inside if model.base_model is not model else set()
    return outside | {model.get_output_embeddings()}
