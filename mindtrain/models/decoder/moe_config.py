"""The settings of a decoder that has experts and their router."""

from typing import Any, ClassVar, Literal

from pydantic import model_validator

from mindtrain.config.schema import Count, Index, NonNegative, Positive
from mindtrain.layers.router import Routing
from mindtrain.models.base import ModelConfig
from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.parallel.layout import Layout
from mindtrain.rows import RowShape


class MoeConfig(DecoderConfig):
    spellings: ClassVar[dict[str, str]] = DecoderConfig.spellings | {
        "moe_expert_capacity_factor": "capacity_factor",
        "num_local_experts": "num_experts",
    }

    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Index] = []
    norm_topk_prob: bool = False
    moe_router_pre_softmax: bool = True
    routed_scaling_factor: Positive = 1.0
    capacity_factor: Positive | None = None
    moe_token_drop_policy: Literal["probs", "position"] = "probs"
    router_aux_loss_coef: NonNegative = 0.001
    moe_aux_loss_coeff: NonNegative | None = None
    moe_router_load_balancing_type: Literal["seq_aux_loss", "sub_seq_aux_loss", "gbs_aux_loss"] = "seq_aux_loss"

    @classmethod
    def keys_that_transformers_ignores(cls, published: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        router = {"routed_scaling_factor": (1,), "moe_router_pre_softmax": (True,), "capacity_factor": ()}
        return super().keys_that_transformers_ignores(published) | router

    @model_validator(mode="after")
    def _router_can_learn(self) -> "MoeConfig":
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok {self.num_experts_per_tok} is above num_experts {self.num_experts}")
        if self.num_experts_per_tok == 1 and not self.moe_router_pre_softmax:
            raise ValueError("with num_experts_per_tok 1, moe_router_pre_softmax must be True, or every weight is 1")
        return self

    @property
    def sparse_layers(self) -> list[int]:
        every_nth = range(self.decoder_sparse_step - 1, self.num_hidden_layers, self.decoder_sparse_step)
        return [index for index in every_nth if index not in self.mlp_only_layers]

    @property
    def balance_coefficient(self) -> float:
        return self.router_aux_loss_coef if self.moe_aux_loss_coeff is None else self.moe_aux_loss_coeff

    def routing(self, layout: Layout) -> Routing:
        balancing = self.moe_router_load_balancing_type
        return Routing(
            experts=self.num_experts,
            choices=self.num_experts_per_tok,
            # A softmax over only the chosen logits is the same as normalising their probabilities.
            normalise=self.norm_topk_prob or not self.moe_router_pre_softmax,
            scale=self.routed_scaling_factor,
            capacity_factor=self.capacity_factor,
            drop_policy=self.moe_token_drop_policy,
            balance_parts=layout.row_slices if balancing == "sub_seq_aux_loss" else 1,
            balance_over_batch=balancing == "gbs_aux_loss",
        )

    def maths_beyond_shapes(self) -> dict[str, Any]:
        router = {"num_experts_per_tok", "norm_topk_prob", "moe_router_pre_softmax", "routed_scaling_factor"}
        return super().maths_beyond_shapes() | self.model_dump(include=router)

    def changes_for_verifying(self, layout: Layout) -> dict[str, Any]:
        # One device takes the data shards' rows in turn, so it cannot count their assignments together.
        pools_shards = self.moe_router_load_balancing_type == "gbs_aux_loss" and layout.dp > 1
        return super().changes_for_verifying(layout) | (
            {"moe_router_load_balancing_type": "seq_aux_loss"} if pools_shards else {}
        )

    def changes_for_prediction(self) -> dict[str, Any]:
        """Prediction drops no token, because an expert's capacity is defined only for a whole training row."""
        return {"capacity_factor": None, "moe_router_load_balancing_type": "seq_aux_loss"}

    def sizes_split_by_mp(self, layout: Layout) -> dict[str, int]:
        sizes = super().sizes_split_by_mp(layout)
        if len(self.sparse_layers) == self.num_hidden_layers:
            del sizes["intermediate_size"]
        return sizes if layout.ep > 1 else sizes | {"moe_intermediate_size": self.moe_intermediate_size}

    def problems(self, layout: Layout, rows: RowShape) -> list[str]:
        found = super().problems(layout, rows)
        if self.num_experts % layout.ep:
            found.append(
                f"parallel_config.expert_parallel: {layout.ep} does not divide num_experts {self.num_experts}."
            )
        parts = max(self.routing(layout).balance_parts, layout.cp * layout.mp if layout.ep > 1 else 1)
        if rows.seq_length % parts:
            found.append(
                f"seq_length {rows.seq_length} must be a multiple of model_parallel x context_parallel, {parts}."
            )
        return found

    def changes_from(self, pretrained: ModelConfig) -> list[str]:
        keys = ("num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "capacity_factor")
        if not (self.norm_topk_prob and getattr(pretrained, "norm_topk_prob", False)):
            keys += ("moe_router_pre_softmax",)  # type: ignore[assignment]
        changed = [
            f"{key} is {getattr(self, key)}, not {getattr(pretrained, key, None)}"
            for key in keys
            if getattr(self, key) != getattr(pretrained, key, None)
        ]
        return [f"The recipe changes the pretrained router: {'; '.join(changed)}."] if changed else []
