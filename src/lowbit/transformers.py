"""Transformers' Auto classes, with ipex-llm's keywords for low-bit weights."""

import os
from collections.abc import Sequence
from typing import Any

import transformers

from lowbit.hf.convert import Options
from lowbit.hf.load import is_low_bit, load


class _Auto:
    """Stands for the class of the same name in transformers."""

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike,
        *args: Any,
        load_in_4bit: bool = False,
        load_in_low_bit: str | None = None,
        optimize_model: bool = True,
        modules_to_not_convert: Sequence[str] | None = None,
        cpu_embedding: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Load a model, quantizing each weight as it is read. Other keywords go to transformers.

        Args:
            load_in_4bit: The same as `load_in_low_bit="sym_int4"`.
            load_in_low_bit: A format's name. With neither, the weights keep their values and their type.
            optimize_model: False leaves out the fast path.
            modules_to_not_convert: Modules whose dotted names contain one of these stay in float.
            cpu_embedding: Keep the embedding table in host memory when the model goes to a GPU.
        """
        low_bit = "sym_int4" if load_in_4bit and load_in_low_bit is None else load_in_low_bit
        options = Options(low_bit, optimize_model, modules_to_not_convert or (), cpu_embedding)
        return load(getattr(transformers, cls.__name__), pretrained_model_name_or_path, options, *args, **kwargs)

    @classmethod
    def load_low_bit(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Any:
        """Open a folder that `save_low_bit` wrote. It takes the keywords of `from_pretrained`."""
        if not is_low_bit(pretrained_model_name_or_path, **kwargs):
            raise ValueError(f"{pretrained_model_name_or_path} was not saved by lowbit. Load it with from_pretrained.")
        return cls.from_pretrained(pretrained_model_name_or_path, **kwargs)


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
