"""The router and the stacked experts under their Hugging Face and MindFormers names."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar

from mindtrain.models.decoder.moe_config import MoeConfig
from mindtrain.models.decoder.weights import DecoderWeights
from mindtrain.models.weight_table import Export, Part, Stored

# Ours -> (MindFormers "mcore", MindFormers legacy)
_UPSTREAM_MATRICES = {"gate": ("gating", "w1"), "up": ("hidden", "w3"), "down": ("linear_fc2", "w2")}
_LEGACY_ROUTED = ("feed_forward", "feed_forward.routed_experts")
"""Without a shared expert, and with one."""


class MoeWeights(DecoderWeights[MoeConfig]):
    block: ClassVar[str] = "mlp"
    shared: ClassVar[str] = "shared_expert"
    matrices: ClassVar[dict[str, str]] = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    """What the family's folders call the mixture of experts, its shared expert, and an expert's matrices."""

    def __init__(self, config: MoeConfig) -> None:
        super().__init__(config)
        block, experts = self.block, [f"experts.{index}" for index in range(config.num_experts)]

        def of_each(owners: list[str], *kinds: str) -> list[str]:
            return [f"{block}.{owner}.{self.matrices[kind]}.weight" for owner in owners for kind in kinds]

        self.in_a_layer |= {
            "mlp.router.weight": Stored([f"{block}.gate.weight"]),
            "mlp.router.bias": Stored([f"{block}.gate.e_score_correction_bias"]),
            "mlp.experts.gate_up": Stored(of_each(experts, "gate", "up"), axes=(0, 3, 1, 2)),
            "mlp.experts.down": Stored(of_each(experts, "down"), axes=(0, 2, 1)),
            "mlp.shared.gate_up": Stored(of_each([self.shared], "gate", "up"), axes=(2, 0, 1)),
            "mlp.shared.down": Stored(of_each([self.shared], "down")),
            "mlp.shared.score": Stored([f"{block}.shared_expert_gate.weight"]),
        }
        self._kinds = {theirs: ours for ours, theirs in self.matrices.items()}

    def parts_in_a_layer(self, layer: str, module: str, kind: str) -> list[Part]:
        mcore, legacy = f"decoder.layers.{layer}.mlp", f"model.layers.{layer}"
        match module.removeprefix(f"{self.block}.").split("."):
            case ["gate"] if kind == "weight":
                routers = [f"{legacy}.{routed}.router.dense" for routed in _LEGACY_ROUTED]
                return [Part(f"{name}.weight") for name in (f"{mcore}.router", f"{legacy}.mlp.gate", *routers)]
            case ["gate"]:
                return [Part(f"{mcore}.router.expert_bias")]
            case ["shared_expert_gate"]:
                return [Part(f"{legacy}.feed_forward.shared_experts_gate.weight")]
            case [self.shared, matrix]:
                names = _UPSTREAM_MATRICES[self._kinds[matrix]]
                owners = (f"{mcore}.shared_experts", f"{legacy}.feed_forward.shared_experts")
                return [Part(f"{owner}.{name}.weight") for owner, name in zip(owners, names)]
            case ["experts", number, matrix]:
                return self._of_an_expert(layer, int(number), self._kinds[matrix])
        return super().parts_in_a_layer(layer, module, kind)

    def _of_an_expert(self, layer: str, expert: int, kind: str) -> list[Part]:
        experts, hidden, width = self.config.num_experts, self.config.hidden_size, self.config.moe_intermediate_size
        mcore, theirs, (alone, legacy) = (
            f"decoder.layers.{layer}.mlp",
            f"model.layers.{layer}",
            _UPSTREAM_MATRICES[kind],
        )
        outputs, inputs = (hidden, width) if kind == "down" else (width, hidden)
        slot, slots, stack = {"gate": (0, 2, "weight1"), "up": (1, 2, "weight1"), "down": (0, 1, "weight2")}[kind]

        def run(number: int, length: int) -> range:
            return range(number * length, (number + 1) * length)

        columns = slice(slot * outputs, (slot + 1) * outputs)
        # transformers 5 stacks the experts' matrices, with each one's gate rows before its up rows.
        fused = f"{theirs}.mlp.experts.{'down_proj' if kind == 'down' else 'gate_up_proj'}"
        return [
            Part(f"{mcore}.experts.{expert}.{alone}.weight"),
            Part(f"{mcore}.experts.{stack}", (experts * inputs, slots * outputs), run(expert, inputs), columns, True),
            Part(fused, (experts, slots * outputs, inputs), run(slots * expert + slot, outputs)),
            *(
                Part(f"{theirs}.{routed}.ffn.{legacy}.weight", (experts, outputs, inputs), run(expert, outputs))
                for routed in _LEGACY_ROUTED
            ),
        ]

    def upstream_name(self, hugging_face_name: str) -> None:
        return None

    def export(self) -> Export:
        config, plan = self.config, super().export()
        plan = replace(plan, config=plan.config | {"num_experts_per_tok": config.num_experts_per_tok})
        if "routed_scaling_factor" in plan.config:
            return plan
        # This class has no such key, but an expert's output is linear in its down projection.
        factors = {f"layers.{index}.mlp.experts.down": config.routed_scaling_factor for index in config.sparse_layers}
        return replace(plan, factors=factors)


class LookaheadWeights(MoeWeights):
    """Folders number the modules of multi-token prediction on from the layers. Each repeats the embedding and head."""

    shared = "shared_experts"
    _JOIN = re.compile(r"((?:model\.)?layers\.\d+\.)(?:eh_proj|join)\.weight")

    def __init__(self, config: MoeConfig) -> None:
        super().__init__(config)
        self.in_a_layer |= {
            "token_norm.weight": Stored(["enorm.weight"]),
            "hidden_norm.weight": Stored(["hnorm.weight"]),
            "join.weight": Stored(["eh_proj.weight"]),
            "final_norm.weight": Stored(["shared_head.norm.weight"]),
        }

    def _copies(self) -> dict[str, str]:
        config, table = self.config, "model.embed_tokens.weight"
        names = {"embed_tokens": table, "shared_head.head": table if config.tie_word_embeddings else "lm_head.weight"}
        layers = range(config.num_hidden_layers, config.layer_count)
        return {f"model.layers.{layer}.{copy}.weight": name for layer in layers for copy, name in names.items()}

    def dispensable(self, spare: Collection[str]) -> set[str]:
        unused_modules, copies = tuple(found[1] for found in map(self._JOIN.fullmatch, spare) if found), self._copies()
        return {name for name in spare if name.startswith(unused_modules) or name in copies}

    def export(self) -> Export:
        plan = super().export()
        # Inference engines read these two, though transformers does not.
        router = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        return replace(plan, config=plan.config | router, copies=self._copies())
