"""Where a checkpoint's files come from: a folder, Hugging Face or ModelScope."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils import cached_file

from lowbit.hf.mapped import Found, tensors_in

HUB_DEFAULTS = {
    **dict.fromkeys(("cache_dir", "proxies", "revision", "token")),
    **{"force_download": False, "local_files_only": False, "subfolder": ""},
}


@dataclass(frozen=True)
class Origin:
    name: str
    hub: dict[str, Any] = field(default_factory=HUB_DEFAULTS.copy)  # the keywords that transformers' downloads take
    trust_remote_code: bool | None = None
    download: Callable[..., object] | None = None  # fills the folder `name`, which so far holds only settings

    @staticmethod
    def take(name: str | os.PathLike, kwargs: dict[str, Any]) -> "Origin":
        """Removes the keywords that it uses from `kwargs`."""
        hub = {key: kwargs.pop(key, default) for key, default in HUB_DEFAULTS.items()}
        model_hub, trust = kwargs.pop("model_hub", "huggingface"), kwargs.pop("trust_remote_code", None)
        if model_hub not in ("huggingface", "modelscope"):
            raise ValueError(f'model_hub must be "huggingface" or "modelscope", not {model_hub!r}.')
        if model_hub == "huggingface" or os.path.exists(name):
            return Origin(os.fspath(name), hub, trust)
        download = _modelscope(os.fspath(name), hub)
        folder = download(allow_patterns=["*.json", "*.py"])
        return Origin(folder, HUB_DEFAULTS | {"subfolder": hub["subfolder"]}, trust, download)

    def locate(self, file: str) -> Path:
        if self.download:
            self.download(allow_patterns=[f"*{file}"])
        return Path(cached_file(self.name, file, **self.hub))

    def complete(self) -> None:
        """Begin the large download, now that the checkpoint is known to be readable."""
        if self.download:
            self.download()

    def config(self, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The config, changed by the keywords that name its fields, and the other keywords."""
        try:
            config, rest = transformers.AutoConfig.from_pretrained(
                self.name, return_unused_kwargs=True, trust_remote_code=self.trust_remote_code, **self.hub, **kwargs
            )
        except OSError as error:
            raise self._absent(error) from error
        except ValueError as error:
            if "model_type" in str(error):
                raise self._absent(error) from error
            raise
        return config, {key: value for key, value in rest.items() if key in kwargs}

    def _absent(self, cause: Exception) -> OSError:
        return OSError(
            f"Cannot load the model {self.name!r}. Give a folder that holds config.json, or a name on huggingface.co; "
            f"a private or gated one needs `hf auth login`. The cause: {cause}"
        )

    def tensors(self, config: Any, kwargs: dict[str, Any]) -> Found:
        """Every tensor of the weight files that transformers would choose. Removes the keywords that it uses."""
        files, _ = _get_resolved_checkpoint_files(
            self.name,
            variant=kwargs.pop("variant", None),
            gguf_file=None,
            use_safetensors=kwargs.pop("use_safetensors", None),
            user_agent={},
            is_remote_code=True,  # or it would ask the hub to convert a pickled checkpoint
            transformers_explicit_filename=getattr(config, "transformers_weights", None),
            download_kwargs=self.hub,
        )
        return {name: tensor for file in files for name, tensor in tensors_in(Path(file)).items()}


def _modelscope(name: str, hub: dict[str, Any]) -> Callable[..., str]:
    given = {key: value for key, value in hub.items() if value and key != "subfolder"}
    if unknown := set(given) - {"cache_dir", "revision", "local_files_only", "token"}:
        raise TypeError(f'model_hub="modelscope" takes no {unknown.pop()}.')
    try:
        from modelscope import snapshot_download
    except ImportError as error:
        raise ImportError('model_hub="modelscope" needs its client: pip install modelscope') from error
    return partial(snapshot_download, name, **given)
