"""DeepSeek-MoE: Llama, with routed and shared experts in place of most of its MLPs."""

import tempfile
import weakref
from types import SimpleNamespace
from typing import Any

from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, LlamaPreTrainedModel, initialization
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter


@strict
class DeepseekConfig(LlamaConfig):
    model_type = "deepseek"
    attribute_map = {"num_experts": "n_routed_experts", "num_local_experts": "n_routed_experts"}  # noqa: RUF012
    base_model_tp_plan = None

    moe_intermediate_size: int = 1408
    n_routed_experts: int | None = 64
    n_shared_experts: int | None = 2
    num_experts_per_tok: int | None = 6
    first_k_dense_replace: int = 1
    moe_layer_freq: int = 1
    norm_topk_prob: bool = False
    scoring_func: str = "softmax"

    def is_sparse(self, layer: int) -> bool:
        return bool(self.n_routed_experts) and layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0


class DeepseekMoE(nn.Module):
    def __init__(self, config: DeepseekConfig) -> None:
        super().__init__()
        if config.scoring_func != "softmax":
            raise ValueError(f"DeepSeek-MoE scores its experts with softmax, not {config.scoring_func!r}.")
        self.gate = Qwen3MoeTopKRouter(config)
        self.gate.norm_topk_prob &= self.gate.top_k > 1  # a lone expert keeps its score
        self.experts = Qwen3MoeExperts(config)
        self.shared_experts = None
        if config.n_shared_experts:
            width = config.n_shared_experts * config.moe_intermediate_size
            self.shared_experts = LlamaMLP(SimpleNamespace(**vars(config) | {"intermediate_size": width}))

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        _, weights, chosen = self.gate(tokens)
        routed = self.experts(tokens, chosen, weights).view_as(hidden_states)
        return routed if self.shared_experts is None else routed + self.shared_experts(hidden_states)


class DeepseekPreTrainedModel(LlamaPreTrainedModel):
    config: DeepseekConfig
    config_class = DeepseekConfig

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Experts are stacked as they load, so those that go to disk need a folder. The original asked for none."""
        if kwargs.get("device_map") is None or kwargs.get("offload_folder") is not None:
            return super().from_pretrained(*args, **kwargs)
        folder = tempfile.TemporaryDirectory(prefix="lowbit-offload-")
        loaded = super().from_pretrained(*args, **kwargs | {"offload_folder": folder.name})
        weakref.finalize(loaded[0] if isinstance(loaded, tuple) else loaded, folder.cleanup)
        return loaded

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # transformers would look for the experts in this file's text

    def _init_weights(self, module: Any) -> None:
        super()._init_weights(module)
        for parameter in module.parameters() if isinstance(module, Qwen3MoeExperts | Qwen3MoeTopKRouter) else ():
            initialization.normal_(parameter, std=self.config.initializer_range)


class DeepseekModel(DeepseekPreTrainedModel, LlamaModel):
    def post_init(self) -> None:
        """Llama's constructor calls this with the layers built, before it initialises their weights."""
        for index, layer in enumerate(self.layers):
            if self.config.is_sparse(index):
                layer.mlp = DeepseekMoE(self.config)
        super().post_init()


class DeepseekForCausalLM(DeepseekPreTrainedModel, LlamaForCausalLM):
    def __init__(self, config: DeepseekConfig) -> None:
        LlamaPreTrainedModel.__init__(self, config)
        self.model = DeepseekModel(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
