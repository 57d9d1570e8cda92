"""The settings of a decoder that has experts and their router."""

import math
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from mindtrain.config.decoder_dialects import MOE_SPELLINGS
from mindtrain.config.schema import Count, Index, NonNegative, Positive
from mindtrain.layers.expert_choice import Groups
from mindtrain.layers.router import Routing
from mindtrain.models.base import ModelConfig
from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.parallel.layout import Layout
from mindtrain.rows import RowShape

_CHOICE_KEYS = ("scoring_func", "n_group", "topk_group", "topk_method", "moe_router_enable_expert_bias")


def load_figure(layer: int, expert: int) -> str:
    return f"expert_load/{layer}/{expert}"


class MoeConfig(DecoderConfig):
    spellings: ClassVar[dict[str, str]] = DecoderConfig.spellings | MOE_SPELLINGS
    optional_keys: ClassVar[tuple[str, ...]] = (
        *DecoderConfig.optional_keys, *_CHOICE_KEYS, "decoder_sparse_step", "mlp_only_layers", "first_k_dense_replace",
        "n_shared_experts", "shared_expert_intermediate_size", "use_shared_expert_gating", "norm_topk_prob",
        "moe_router_pre_softmax", "routed_scaling_factor", "capacity_factor",
    )  # fmt: skip
    transformers_keys: ClassVar[tuple[str, ...]] = (
        "attention_bias", "num_experts", "moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers",
        "norm_topk_prob", "router_aux_loss_coef",
    )  # fmt: skip
    size_keys: ClassVar[tuple[str, ...]] = (*DecoderConfig.size_keys, "first_k_dense_replace", "n_shared_experts")
    # The bias is a part of the pretrained routing, which a narrow dataset would pull apart.
    fine_tuning_defaults: ClassVar[dict[str, Any]] = {"moe_router_bias_update_rate": 0.0}

    num_experts: Count
    """The experts in a layer, without the shared one."""
    num_experts_per_tok: Count
    """The experts that each token goes to."""
    moe_intermediate_size: Count
    """The width of each expert. In Mixtral it is `intermediate_size` unless it is given."""
    decoder_sparse_step: Count = 1
    """Only every nth layer has experts; the others have a dense MLP."""
    mlp_only_layers: list[Index] = []
    """The layers, from 0, that have a dense MLP in place of experts."""
    first_k_dense_replace: Index = 0
    """How many layers, from the first, have a dense MLP in place of experts."""
    n_shared_experts: NonNegative = 0
    """The width of an MLP that every token also goes to, counted in experts; 0 is none."""
    shared_expert_intermediate_size: Index | None = None
    """That width in channels. Unset, it is `n_shared_experts` x `moe_intermediate_size`."""
    use_shared_expert_gating: bool = False
    """Multiplies the shared expert's result by the sigmoid of a learned score."""
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    """An expert's score is a softmax over all the router's logits, or the sigmoid of its own."""
    n_group: Count = 1
    """The number of equal groups that the experts form."""
    topk_group: Count = 1
    """How many of the best groups a token may choose its experts from."""
    topk_method: Literal["noaux_tc", "group_limited_greedy", "greedy"] = "noaux_tc"
    """`noaux_tc` judges a group by its two best scores, `group_limited_greedy` by its best; `greedy` has no groups."""
    moe_router_enable_expert_bias: bool = False
    """Evens the load by a bias on the scores that choose the experts. Their weights do not include it."""
    moe_router_bias_update_rate: NonNegative = 0.001
    """How far that bias moves after each update. With `run_mode: finetune`, the default is 0."""
    norm_topk_prob: bool = False
    """Divides the weights of a token's chosen experts by their sum."""
    moe_router_pre_softmax: bool = True
    """Takes the softmax over all experts. False takes it over only the chosen ones."""
    routed_scaling_factor: Positive = 1.0
    """Multiplies the weights of a token's chosen experts."""
    capacity_factor: Positive | None = None
    """An expert keeps at most this times its fair share of a row's tokens. Unset, nothing is dropped."""
    moe_token_drop_policy: Literal["probs", "position"] = "probs"
    """Whether a full expert drops the tokens with the lowest weights (`probs`) or the latest (`position`)."""
    router_aux_loss_coef: NonNegative = 0.001
    """The weight of the load-balancing loss, which is summed over layers."""
    moe_aux_loss_coeff: NonNegative | None = None
    """The same weight. If it is set, it wins over `router_aux_loss_coef`."""
    moe_z_loss_coeff: NonNegative = 0.0
    """The weight of the z-loss, which keeps the router's logits small; 0 turns it off."""
    moe_router_load_balancing_type: Literal["seq_aux_loss", "sub_seq_aux_loss", "gbs_aux_loss"] = "seq_aux_loss"
    """Whether the load is balanced over each row, each rank's slice of a row, or a micro-batch of all replicas."""

    @model_validator(mode="after")
    def _router_can_learn(self) -> "MoeConfig":
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok {self.num_experts_per_tok} is above num_experts {self.num_experts}")
        if self.num_experts_per_tok == 1 and not self.moe_router_pre_softmax:
            raise ValueError("with num_experts_per_tok 1, moe_router_pre_softmax must be True, or every weight is 1")
        if groups := self.groups:
            size, spare = divmod(self.num_experts, groups.number)
            if spare or size < groups.judged_by:
                raise ValueError(
                    f"n_group {groups.number} does not split {self.num_experts} experts into equal groups "
                    f"of at least {groups.judged_by}"
                )
            if groups.chosen * size < self.num_experts_per_tok:
                raise ValueError(
                    f"topk_group {groups.chosen} leaves {groups.chosen * size} experts to choose from, "
                    f"fewer than num_experts_per_tok {self.num_experts_per_tok}"
                )
        return self

    @property
    def sparse_layers(self) -> list[int]:
        every_nth = range(self.decoder_sparse_step - 1, self.num_hidden_layers, self.decoder_sparse_step)
        own = [
            index for index in every_nth if index >= self.first_k_dense_replace and index not in self.mlp_only_layers
        ]
        return [*own, *range(self.num_hidden_layers, self.layer_count)]

    @property
    def shared_width(self) -> int:
        stated = self.shared_expert_intermediate_size
        return int(self.n_shared_experts * self.moe_intermediate_size) if stated is None else stated

    @property
    def groups(self) -> Groups | None:
        if self.topk_method == "greedy" or self.topk_group >= self.n_group:
            return None
        return Groups(self.n_group, self.topk_group, 2 if self.topk_method == "noaux_tc" else 1)

    @property
    def normalises(self) -> bool:
        """A softmax over only the chosen logits is the same as normalising their probabilities."""
        return self.norm_topk_prob or (self.scoring_func == "softmax" and not self.moe_router_pre_softmax)

    @property
    def balance_coefficient(self) -> float:
        return self.router_aux_loss_coef if self.moe_aux_loss_coeff is None else self.moe_aux_loss_coeff

    def routing(self, layout: Layout, layer: int = 0) -> Routing:
        balancing = self.moe_router_load_balancing_type
        return Routing(
            experts=self.num_experts,
            choices=self.num_experts_per_tok,
            normalise=self.normalises,
            scale=self.routed_scaling_factor,
            capacity_factor=self.capacity_factor,
            drop_policy=self.moe_token_drop_policy,
            balance_parts=layout.row_slices if balancing == "sub_seq_aux_loss" else 1,
            balance_over_batch=balancing == "gbs_aux_loss",
            sigmoid=self.scoring_func == "sigmoid",
            groups=self.groups,
            has_bias=self.moe_router_enable_expert_bias,
            bias_rate=self.moe_router_bias_update_rate,
            load_figures=tuple(load_figure(layer, expert) for expert in range(self.num_experts)),
            has_z_loss=self.moe_z_loss_coeff > 0,
        )

    def structure(self) -> dict[str, Any]:
        # From this factor on, one expert has room for every token of a row.
        drops = (self.capacity_factor or math.inf) < self.num_experts / self.num_experts_per_tok
        dense = [index for index in range(self.num_hidden_layers) if index not in self.sparse_layers]
        of_experts = self.model_dump(include={"scoring_func", "moe_router_enable_expert_bias"}) | {
            "shared_expert_intermediate_size": self.shared_width,
            "use_shared_expert_gating": self.use_shared_expert_gating and self.shared_width > 0,
            "n_group": self.groups and tuple(self.groups),
            "norm_topk_prob": self.normalises,
            "capacity_factor": self.capacity_factor if drops else None,
        }
        return super().structure() | {"mlp_only_layers": dense} | (of_experts if self.sparse_layers else {})

    def for_transformers(self) -> dict[str, Any]:
        groups = self.groups or Groups(1, 1, 2)
        return super().for_transformers() | {
            "norm_topk_prob": self.normalises,
            "router_aux_loss_coef": self.balance_coefficient,
            "mlp_only_layers": sorted({*self.mlp_only_layers, *range(self.first_k_dense_replace)}),
            "shared_expert_intermediate_size": self.shared_width,
            "n_shared_experts": self.shared_width // self.moe_intermediate_size,
            "n_group": groups.number,
            "topk_group": groups.chosen,
        }

    def maths_beyond_shapes(self) -> dict[str, Any]:
        router = {"num_experts_per_tok", "norm_topk_prob", "moe_router_pre_softmax", "routed_scaling_factor"}
        return super().maths_beyond_shapes() | self.model_dump(include={*router, *_CHOICE_KEYS})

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
        if len(self.sparse_layers) == self.layer_count:
            del sizes["intermediate_size"]
        sizes["the shared expert's width"] = self.shared_width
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
        keys = ("num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "capacity_factor", *_CHOICE_KEYS)
        if not (self.norm_topk_prob and getattr(pretrained, "norm_topk_prob", False)):
            keys += ("moe_router_pre_softmax",)  # type: ignore[assignment]
        changed = [
            f"{key} is {getattr(self, key)}, not {getattr(pretrained, key, None)}"
            for key in keys
            if getattr(self, key) != getattr(pretrained, key, None)
        ]
        return [f"The recipe changes the pretrained router: {'; '.join(changed)}."] if changed else []
