"""Write a checkpoint. All of it is staged first, so a save that fails leaves the folder as it was."""

import copy
import errno
import hashlib
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from lowbit.hf.checkpoint import manifest
from lowbit.hf.checkpoint.manifest import Manifest, MatrixEntry, Shard
from lowbit.hf.imported import gguf_file
from lowbit.hf.packed import SUFFIX, PackedWeight, Storage, dotted, float_tensors, views

SHARD_BYTES = 512 << 20  # saving needs about this much memory beyond the model
STAGING = ".lowbit-staging"
REPLACED = "replaced.json"  # in that folder, the manifest that a save is replacing
COMPANIONS = (
    *("tokenizer*.json", "*.model", "*.tiktoken", "*.spm", "vocab.*", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "normalizer.json", "chat_template.*", "*processor_config.json"),
    *("tokenization_*.py", "*processing_*.py"),
)


def save(model: nn.Module, folder: str | os.PathLike, low_bit: str | None) -> None:
    folder = Path(folder)
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("This model carries an adapter. Save that with PEFT, and unload it before saving the model.")
    folder.mkdir(parents=True, exist_ok=True)
    staging, earlier = folder / STAGING, _manifest(folder / manifest.NAME)
    _clear_staging(folder)  # after a save that was killed
    staging.mkdir()
    try:
        companions = _stage_settings(model, folder, staging, earlier) if isinstance(model, PreTrainedModel) else {}
        shards = list(_stage_shards(model, staging))
        Manifest(type(model).__name__, low_bit, shards, companions).write(staging)
        # New shards have new names, so the old checkpoint stays whole until the manifest is replaced.
        files = sorted(staging.iterdir(), key=lambda file: (file.name == manifest.NAME, file.suffix != ".safetensors"))
        for file in files:
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        if earlier is not None:
            shutil.copyfile(folder / manifest.NAME, staging / REPLACED)
        for file in files:
            file.replace(folder / file.name)
    except SafetensorError as error:
        raise OSError(f"Cannot write to {folder}, which is as it was: {error}") from error
    finally:
        _clear_staging(folder)
    for name in set(_own_companions(folder, earlier)) - set(companions) if companions else ():
        (folder / name).unlink()


def _manifest(path: Path) -> Manifest | None:
    with suppress(OSError, ValueError):
        return Manifest.read(path)
    return None


def _clear_staging(folder: Path) -> None:
    """Also delete the shards of whichever checkpoint, the new or the old, did not end up as the folder's."""

    def shards(path: Path) -> set[str]:
        found = _manifest(path)
        return {shard.name for shard in found.shards} if found else set()

    staging = folder / STAGING
    for name in (shards(staging / manifest.NAME) | shards(staging / REPLACED)) - shards(folder / manifest.NAME):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(staging, ignore_errors=True)


def _stage_shards(model: nn.Module, staging: Path) -> Iterator[Shard]:
    stamp, count = secrets.token_hex(4), 0
    entries: list[MatrixEntry] = []
    tensors: dict[str, Tensor] = {}

    def flush() -> Shard:
        nonlocal entries, tensors, count
        count += 1
        shard = Shard(f"lowbit-{stamp}-{count:05}.safetensors", entries)
        save_file(tensors, staging / shard.name)
        entries, tensors = [], {}
        return shard

    for entry, more in _pieces(model):
        if tensors and sum(x.nbytes for x in [*tensors.values(), *more.values()]) > SHARD_BYTES:
            yield flush()
        entries += [entry] if entry else []
        tensors |= more
    yield flush()


def _pieces(model: nn.Module) -> Iterator[tuple[MatrixEntry | None, dict[str, Tensor]]]:
    """What must stay in one shard: a matrix, or a tensor that is not converted."""
    storages: dict[Storage, dict[PackedWeight, list[str]]] = {}
    for path, _, name, view in views(model):
        assert isinstance(view.source, PackedWeight)
        storages.setdefault(view.source.storage, {}).setdefault(view.source, []).append(dotted(path, name))
    for storage, names in storages.items():
        weights = sorted(names, key=lambda weight: weight.part_indices.start)
        tied, notes = [names[weight] for weight in weights], [weight.note for weight in weights]
        entry = MatrixEntry(storage.matrix.format.name, tied, weights[0].calibrated, notes)
        fields = ((weight, *field) for weight in weights for field in weight.portable_tensors().items())
        yield entry, {f"{names[weight][0]}{SUFFIX}.{field}": tensor.cpu() for weight, field, tensor in fields}
    seen = set()
    for name, tensor in float_tensors(model).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield None, {name: tensor.detach().to("cpu", copy=True).contiguous()}


def _stage_settings(model: Any, folder: Path, staging: Path, earlier: Manifest | None) -> dict[str, str]:
    """The configs, and the tokenizer and processor of the model's source. Gives the digests of the latter."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = {"quant_method": manifest.QUANT_METHOD}
    if model._auto_class is not None:
        custom_object_save(model, staging, config=config)
    config.save_pretrained(staging)
    if model.can_generate():
        model.generation_config.to_json_file(staging / "generation_config.json")
    if set(_companions_in(folder)) - set(_own_companions(folder, earlier)):
        return {}  # the caller has saved a tokenizer here
    try:
        _stage_companions(model.config, staging)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        name = model.config.name_or_path
        warnings.warn(f"The tokenizer of {name} is out of reach, so save it yourself: {error}", stacklevel=4)
    return {name: _digest(staging / name) for name in _companions_in(staging)}


def _stage_companions(config: Any, staging: Path) -> None:
    source = str(config.name_or_path)
    if Path(source).is_file():
        gguf_file.tokenizer(source).save_pretrained(staging)
    elif source:
        if not Path(source).is_dir():
            revision = getattr(config, "_commit_hash", None)
            source = huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=list(COMPANIONS))
        for name in _companions_in(Path(source)):
            shutil.copyfile(Path(source, name), staging / name)


def _companions_in(folder: Path) -> list[str]:
    return [file.name for file in folder.iterdir() if file.is_file() and any(fnmatch(file.name, p) for p in COMPANIONS)]


def _own_companions(folder: Path, earlier: Manifest | None) -> list[str]:
    """Those that an earlier save wrote, and that nobody has changed since."""
    recorded = earlier.companions if earlier else {}
    return [name for name in _companions_in(folder) if recorded.get(name) == _digest(folder / name)]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
