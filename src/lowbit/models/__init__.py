"""Classes for checkpoints that transformers lacks, composed from its own blocks.

Importing this package registers them with the Auto classes, where they win over a checkpoint's remote code.
"""

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

# In 5.17, the name that `transformers` itself exports is a stand-in that asks for torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from lowbit.models.deepseek import DeepseekConfig, DeepseekForCausalLM, DeepseekModel
from lowbit.models.phi3_v import Phi3VConfig, Phi3VForCausalLM
from lowbit.models.phi3_v_processing import Phi3VImageProcessor, Phi3VProcessor

__all__ = [
    "DeepseekConfig",
    "DeepseekForCausalLM",
    "DeepseekModel",
    "Phi3VConfig",
    "Phi3VForCausalLM",
    "Phi3VImageProcessor",
    "Phi3VProcessor",
]

if "deepseek" not in transformers.CONFIG_MAPPING:
    transformers.AutoConfig.register("deepseek", DeepseekConfig)
    transformers.AutoModel.register(DeepseekConfig, DeepseekModel)
    transformers.AutoModelForCausalLM.register(DeepseekConfig, DeepseekForCausalLM)
    # Its checkpoints name their experts as Qwen2-MoE's do, and they are stacked in the same way.
    register_checkpoint_conversion_mapping("deepseek", get_checkpoint_conversion_mapping("qwen2_moe"), overwrite=True)

if "phi3_v" not in transformers.CONFIG_MAPPING:
    transformers.AutoConfig.register("phi3_v", Phi3VConfig)
    transformers.AutoModelForCausalLM.register(Phi3VConfig, Phi3VForCausalLM)
    transformers.AutoModelForImageTextToText.register(Phi3VConfig, Phi3VForCausalLM)
    AutoImageProcessor.register(Phi3VConfig, image_processor_classes={"pil": Phi3VImageProcessor})
    transformers.AutoProcessor.register(Phi3VConfig, Phi3VProcessor)
