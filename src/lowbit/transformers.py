"""Transformers' Auto classes, with ipex-llm's keywords for low-bit weights."""

import os
from collections.abc import Sequence
from typing import Any

import transformers

from lowbit.hf.imported import gguf_file
from lowbit.hf.load import Loader
from lowbit.hf.options import DEFAULT_FORMAT, Options


class _Auto:
    """Stands for the class of the same name in transformers."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
        """Load a model, quantizing each weight as it is read. Keywords besides these go to transformers.

        Args:
            load_in_4bit: The same as `load_in_low_bit="sym_int4"`.
            load_in_low_bit: A format's name. With neither, the weights keep their values and their type.
                "auto" keeps a low-bit checkpoint as it is, and gives any other sym_int4.
            optimize_model: False leaves out the fast path.
            modules_to_not_convert: Modules whose dotted names contain one of these stay in float.
            cpu_embedding: Keep the embedding table in host memory when the model goes to a GPU.
            kv_cache_bits: 8 halves the cache of keys and values.
            speculative: Also load a sym_int4 copy, which drafts tokens for this model to check.
            mixed_precision: Give the head and the embedding 8 bits, where they would have 6.
            model_hub: "huggingface" or "modelscope".
            gguf_file: A file in that folder or repository. The first argument may also be such a file's path.
        """
        return cls._load(pretrained_model_name_or_path, args, only_ours=False, **kwargs)

    @classmethod
    def load_low_bit(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Any:
        """Open a folder that `save_low_bit` wrote. It takes the keywords of `from_pretrained`."""
        return cls._load(pretrained_model_name_or_path, (), only_ours=True, **kwargs)

    @classmethod
    def from_gguf(cls, path: str | os.PathLike, low_bit: str | None = None, **kwargs: Any) -> tuple[Any, Any]:
        """A GGUF file's model and tokenizer. It takes the keywords of `from_pretrained`."""
        path = os.path.abspath(path)
        model = cls.from_pretrained(path, **{"gguf_file": path, "load_in_low_bit": low_bit} | kwargs)
        return model, gguf_file.tokenizer(model.name_or_path)

    @classmethod
    def _load(
        cls,
        name: str | os.PathLike,
        args: tuple,
        /,
        only_ours: bool,
        load_in_4bit: bool = False,
        load_in_low_bit: str | None = None,
        optimize_model: bool = True,
        modules_to_not_convert: Sequence[str] | None = None,
        cpu_embedding: bool = False,
        kv_cache_bits: int = 16,
        speculative: bool = False,
        mixed_precision: bool = False,
        **kwargs: Any,
    ) -> Any:
        low_bit = DEFAULT_FORMAT if load_in_4bit and load_in_low_bit is None else load_in_low_bit
        skipped = modules_to_not_convert or ()
        options = Options(low_bit, optimize_model, skipped, cpu_embedding, kv_cache_bits, mixed_precision)
        loader = Loader(getattr(transformers, cls.__name__), name, args, kwargs)
        if only_ours and not loader.is_ours:
            raise ValueError(f"{name} was not saved by lowbit. Load it with from_pretrained.")
        return loader.load(options, speculative)


class AutoModel(_Auto): ...


class AutoModelForCausalLM(_Auto): ...


class AutoModelForImageTextToText(_Auto): ...


class AutoModelForMaskedLM(_Auto): ...


class AutoModelForMultipleChoice(_Auto): ...


class AutoModelForNextSentencePrediction(_Auto): ...


class AutoModelForQuestionAnswering(_Auto): ...


class AutoModelForSeq2SeqLM(_Auto): ...


class AutoModelForSequenceClassification(_Auto): ...


class AutoModelForSpeechSeq2Seq(_Auto): ...


class AutoModelForTokenClassification(_Auto): ...
