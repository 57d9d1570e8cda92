"""The router and the stacked experts under their Hugging Face and MindFormers names."""

from mindtrain.models.decoder.moe_config import MoeConfig
from mindtrain.models.decoder.weights import DecoderWeights
from mindtrain.models.weight_table import Export, Part, Stored

_EXPORTED_KEYS = {
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "decoder_sparse_step",
    "mlp_only_layers",
}


class MoeWeights(DecoderWeights[MoeConfig]):
    def __init__(self, config: MoeConfig) -> None:
        super().__init__(config)

        def of_each_expert(*kinds: str) -> list[str]:
            return [f"mlp.experts.{index}.{kind}_proj.weight" for index in range(config.num_experts) for kind in kinds]

        self.in_a_layer |= {
            "mlp.router.weight": Stored(["mlp.gate.weight"]),
            "mlp.experts.gate_up": Stored(of_each_expert("gate", "up"), axes=(0, 3, 1, 2)),
            "mlp.experts.down": Stored(of_each_expert("down"), axes=(0, 2, 1)),
        }

    def parts_in_a_layer(self, layer: str, module: str, kind: str) -> list[Part]:
        mlp = f"decoder.layers.{layer}.mlp"
        if module == "mlp.gate":
            return [Part(f"{mlp}.router.weight")]
        if not module.startswith("mlp.experts."):
            return super().parts_in_a_layer(layer, module, kind)
        experts, hidden, width = self.config.num_experts, self.config.hidden_size, self.config.moe_intermediate_size
        _, _, number, projection = module.split(".")
        alone, stack, height, columns = {
            "gate_proj": ("gating", "weight1", hidden, slice(0, width)),
            "up_proj": ("hidden", "weight1", hidden, slice(width, 2 * width)),
            "down_proj": ("linear_fc2", "weight2", width, slice(0, hidden)),
        }[projection]
        shape = (experts * height, 2 * width if stack == "weight1" else hidden)
        rows = range(int(number) * height, (int(number) + 1) * height)
        return [
            Part(f"{mlp}.experts.{number}.{alone}.weight"),
            Part(f"{mlp}.experts.{stack}", shape, rows, columns, True),
            self._in_fused_experts(layer, int(number), projection),
        ]

    def _in_fused_experts(self, layer: str, expert: int, projection: str) -> Part:
        """transformers 5 stacks the experts' matrices, with each one's gate rows before its up rows."""
        experts, hidden, width = self.config.num_experts, self.config.hidden_size, self.config.moe_intermediate_size
        stacks = f"model.layers.{layer}.mlp.experts"
        if projection == "down_proj":
            return Part(f"{stacks}.down_proj", (experts, hidden, width), range(expert * hidden, (expert + 1) * hidden))
        start = (2 * expert + (projection == "up_proj")) * width
        return Part(f"{stacks}.gate_up_proj", (experts, 2 * width, hidden), range(start, start + width))

    def export(self) -> Export:
        config, dense = self.config, super().export()
        router = {
            "norm_topk_prob": config.norm_topk_prob or not config.moe_router_pre_softmax,
            "router_aux_loss_coef": config.balance_coefficient,
        }
        # transformers has no routed_scaling_factor, but an expert's output is linear in its down projection.
        factors = {f"layers.{index}.mlp.experts.down": config.routed_scaling_factor for index in config.sparse_layers}
        # From this factor on, one expert has room for every token of a row.
        never_full = config.num_experts / config.num_experts_per_tok
        drops = bool(config.sparse_layers) and (config.capacity_factor or never_full) < never_full
        dropping = "capacity_factor: transformers never drops tokens, and would differ wherever training dropped one."
        settings = dense.config | config.model_dump(include=_EXPORTED_KEYS) | router
        return Export(settings, factors, dense.inexpressible + [dropping] * drops)
