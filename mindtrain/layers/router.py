"""The MoE router: which experts each token goes to, with what weight, and how unbalanced that is.

Every rank that shares a row routes the whole row, which costs only a gather of logits.
Capacity and balance are therefore properties of a row, and do not change with the layout.
"""

import math
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.kernels.each import add_into
from mindtrain.kernels.routing import ExpectedCost, TopSoftmax
from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.expert_choice import Groups, Preselection, bias_step
from mindtrain.layers.linear import Linear
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role
from mindtrain.operators import largest, narrow, running_total, scatter, split, total
from mindtrain.parallel.mesh import EVERY_RANK, ROWS, Output, Split


@dataclass(frozen=True)
class Routing:
    experts: int
    choices: int
    normalise: bool = False
    scale: float = 1.0
    capacity_factor: float | None = None
    drop_policy: str = "probs"
    balance_parts: int = 1
    """The balance loss treats each row as this many equal parts."""
    balance_over_batch: bool = False
    """Whether the experts' shares are counted over the whole micro-batch, across data shards."""
    sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit, instead of a softmax over all of them."""
    groups: Groups | None = None
    has_bias: bool = False
    """Whether a bias is added to the scores by which experts are chosen, though not to their weights."""
    bias_rate: float = 0.0
    load_figures: tuple[str, ...] = ()
    """The names of the figures that give this router's loads, against which the bias moves."""
    has_z_loss: bool = False

    @property
    def preselects(self) -> bool:
        """Whether the chosen experts are other than those with the largest logits."""
        return self.has_bias or self.groups is not None

    @property
    def losses(self) -> int:
        return 1 + self.has_z_loss


BALANCE = Output(EVERY_RANK, ms.float32)


def _scores(logits: Tensor, is_sigmoid: bool) -> Tensor:
    return ops.sigmoid(logits) if is_sigmoid else ops.Softmax()(logits)


def _normalised(scores: Tensor) -> Tensor:
    return scores / (total(scores, 1, True) + 1e-20)


class _Routed(nn.Cell):
    """Per-rank code shared by the two users of the logits. The compiler merges what both compute."""

    def __init__(self, setup: Setup, routing: Routing) -> None:
        super().__init__()
        self.experts, self.choices = routing.experts, routing.choices
        self.is_sigmoid, self.is_preselected = routing.sigmoid, routing.preselects
        self.columns = Tensor(np.arange(setup.rows.seq_length, dtype=np.int32).reshape(1, -1, 1))

    def top(self, logits: Tensor) -> Tensor:
        return ops.stop_gradient(largest(logits, self.choices)[1])

    def logits_and_chosen(self, scored: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_preselected:
            return scored, self.top(scored)
        logits, chosen = split(scored, (self.experts, self.choices), 1)
        return logits, ops.stop_gradient(ops.cast(chosen, ms.int32))

    def real(self, lengths: Tensor) -> Tensor:
        """[rows, S, 1]: 0 on padding."""
        return ops.cast(self.columns < lengths.expand_dims(2), ms.float32)

    def by_expert(self, chosen: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
        """Return [rows, S, experts]: each choice's value under its expert, and 0 elsewhere and on padding."""
        of_real_tokens = ops.stop_gradient(values * self.real(lengths).reshape(-1, 1))
        placed = scatter(ops.zeros((chosen.shape[0], self.experts), ms.float32), chosen, of_real_tokens)
        return ops.stop_gradient(placed.reshape(lengths.shape[0], -1, self.experts))

    def assigned(self, chosen: Tensor, lengths: Tensor) -> Tensor:
        return self.by_expert(chosen, ops.ones(chosen.shape, ms.float32), lengths)


class _Choose(_Routed):
    """Returns [tokens, 2 x choices]: the weights, then the experts' numbers. `per_rank` allows one result."""

    def __init__(self, setup: Setup, routing: Routing, split: Split) -> None:
        super().__init__(setup, routing)
        mesh, length = setup.mesh, setup.rows.seq_length
        self.normalise, self.scale = routing.normalise, routing.scale
        self.top_softmax = TopSoftmax(routing.choices)
        self.drops_lightest = routing.drop_policy == "probs"
        fair_share = length * routing.choices / routing.experts
        self.capacity = math.ceil(fair_share * routing.capacity_factor) if routing.capacity_factor else length
        self.drops = self.capacity < length
        self.holders = mesh.row if split == EVERY_RANK else mesh.context
        routes = Output(split, ms.float32, lambda logits, _: (logits[0], 2 * routing.choices))
        self.run = mesh.per_rank(self.local, [ROWS, ROWS], routes)

    def construct(self, logits: Tensor, lengths: Tensor) -> Tensor:
        return self.run(logits, lengths)

    def local(self, scored: Tensor, lengths: Tensor) -> Tensor:
        weights, chosen = self.weights_and_chosen(scored)
        if self.drops:
            kept = self.within_capacity(weights, chosen, lengths)
            weights = weights * ops.stop_gradient(ops.gather_elements(kept.reshape(-1, self.experts), 1, chosen))
        if self.scale != 1:
            weights = weights * self.scale
        return self.holders.own_part(ops.concat((weights, ops.cast(chosen, ms.float32)), 1))

    def weights_and_chosen(self, scored: Tensor) -> tuple[Tensor, Tensor]:
        if self.normalise and not (self.is_sigmoid or self.is_preselected):
            weights, chosen = self.top_softmax(scored)
            return weights, ops.stop_gradient(chosen)
        logits, chosen = self.logits_and_chosen(scored)
        weights = ops.gather_elements(_scores(logits, self.is_sigmoid), 1, chosen)
        return _normalised(weights) if self.normalise else weights, chosen

    def within_capacity(self, weights: Tensor, chosen: Tensor, lengths: Tensor) -> Tensor:
        """Return [rows, S, experts]: 1 for the assignments that each expert keeps."""
        assigned = self.assigned(chosen, lengths)
        if not self.drops_lightest:
            return assigned * ops.cast(running_total(assigned, 1) <= self.capacity, ms.float32)
        claims = self.by_expert(chosen, weights, lengths)
        heaviest = largest(ops.transpose(claims, (0, 2, 1)), self.capacity)[0]
        cutoff = ops.ReduceMin()(heaviest, 2).expand_dims(1)
        above = ops.cast(claims > cutoff, ms.float32)
        # Equal weights are common (repeated prompts, or a single choice); the earliest fill what room is left.
        tied = assigned * ops.cast(claims == cutoff, ms.float32)
        room = self.capacity - total(above, 1, True)
        return above + tied * ops.cast(running_total(tied, 1) <= room, ms.float32)


class _Balance(_Routed):
    """Each rank's share of experts x sum(mean probability x share of assignments), which is 1 when uniform.

    Any z-loss follows, and then a column for each expert: experts x the share of a row's tokens that choose it, as a
    mean over rows.
    """

    def __init__(self, setup: Setup, routing: Routing) -> None:
        super().__init__(setup, routing)
        mesh, layout = setup.mesh, setup.mesh.layout
        self.parts, self.over_batch = routing.balance_parts, routing.balance_over_batch
        self.has_z_loss = routing.has_z_loss
        self.factor, self.expected_cost = routing.experts / mesh.row.size, ExpectedCost()
        self.data_shards = mesh.group(layout.dp if self.over_batch else 1, stride=mesh.row.size)
        shares = BALANCE._replace(shape=lambda *_: (layout.stage_ranks, routing.losses + routing.experts))
        self.run = mesh.per_rank(self.local, [ROWS, ROWS, ROWS], shares)

    def construct(self, logits: Tensor, lengths: Tensor, row_weights: Tensor) -> Tensor:
        return self.run(logits, lengths, row_weights)

    def local(self, scored: Tensor, lengths: Tensor, row_weights: Tensor) -> Tensor:
        by_part = (lengths.shape[0], self.parts, -1)
        logits, chosen = self.logits_and_chosen(scored)
        counts = self.counts(chosen, lengths)
        # What follows from the lengths alone is the same in every layer, so the compiler works it out once.
        real = self.real(lengths).reshape(by_part + (1,))
        assignments = total(real, 2, True) * self.choices
        # Dividing by the whole row's length weights each part by its real tokens.
        token_weights = (row_weights * self.factor / ops.maximum(ops.cast(lengths, ms.float32), 1.0)).reshape(
            -1, 1, 1, 1
        )
        load = total(counts * token_weights, (0, 1, 2)).reshape(1, -1)
        if self.is_preselected:
            # As in DeepSeek-V3, the loss judges the scores themselves, without the bias or the groups.
            counts = self.counts(self.top(logits), lengths)
        if self.over_batch:
            counts = self.data_shards.sum(total(counts, 0, True))
            assignments = total(counts, 3, True)
        costs = ops.stop_gradient(
            (counts * (real * (token_weights / ops.maximum(assignments, 1.0)))).reshape(logits.shape)
        )
        if self.is_sigmoid:
            losses = (total(_normalised(ops.sigmoid(logits)) * costs, (0, 1), True),)
        else:
            losses = (self.expected_cost(logits, costs)[0],)
        if self.has_z_loss:
            losses += (self.z_loss(logits, (real * token_weights).reshape(-1, 1) / self.experts),)  # type: ignore[assignment]
        return ops.concat(losses + (ops.stop_gradient(load),), 1)

    def counts(self, chosen: Tensor, lengths: Tensor) -> Tensor:
        """Return [rows, parts, 1, experts]: how many real tokens choose each expert."""
        return total(self.assigned(chosen, lengths).reshape(lengths.shape[0], self.parts, -1, self.experts), 2, True)

    def z_loss(self, logits: Tensor, token_weights: Tensor) -> Tensor:
        peak = ops.stop_gradient(largest(logits, 1)[0])
        normaliser = ops.log(total(ops.exp(logits - peak), 1, True)) + peak
        return total(normaliser * normaliser * ops.stop_gradient(token_weights), (0, 1), True)


class Tally(Layer):
    """Appends a layer's losses and loads to those of the `earlier` layers, so that one tensor crosses stages.

    That tensor has one width from the second layer on, so that the layers in the middle can share a graph.
    The last returns the sum of each loss, followed by every layer's loads.
    """

    def __init__(self, setup: Setup, routing: Routing, earlier: int, layers: int) -> None:
        super().__init__()
        self.widths, self.own = (routing.losses, routing.experts), routing.losses + routing.experts
        self.is_last, self.room = earlier == layers - 1, (layers - 1) * self.own
        # The first layer has no use for a tally, and the second is handed the first's columns alone.
        self.arriving = (0, self.own, self.room)[min(earlier, 2)]
        width = routing.losses + layers * routing.experts if self.is_last else self.room
        tally = BALANCE._replace(shape=lambda *_: (setup.mesh.layout.stage_ranks, width))
        self.run = setup.mesh.per_rank(self.local, [BALANCE.split, BALANCE.split], tally)

    def construct(self, earlier: Tensor, own: Tensor) -> Tensor:
        return self.run(earlier, own)

    def local(self, earlier: Tensor, own: Tensor) -> Tensor:
        if self.arriving < self.room:
            earlier = ops.concat((ops.zeros((1, self.room - self.arriving), earlier.dtype), earlier), 1)
        if not self.is_last:
            return ops.concat((narrow(earlier, 1, self.own, self.room - self.own), own), 1)
        losses, loads = split(ops.concat((earlier, own), 1).reshape(-1, self.own), self.widths, 1)
        return ops.concat((total(losses, 0, True), ops.stop_gradient(loads).reshape(1, -1)), 1)


class Router(Layer):
    """Returns the routes, split as `route_split`, and each rank's share of the balance loss and the loads."""

    def __init__(self, setup: Setup, hidden_size: int, routing: Routing, route_split: Split) -> None:
        super().__init__()
        mesh = setup.mesh
        self.holders, self.router_dtype = mesh.token_holders, setup.precision.router
        self.gate = Linear(setup, "", hidden_size, routing.experts, dtype=self.router_dtype, role=Role.ROUTER)
        self.is_sigmoid, self.has_bias, self.preselects = routing.sigmoid, routing.has_bias, routing.preselects
        if self.preselects:
            self.preselect = Preselection(routing.experts, routing.choices, routing.groups)
        if self.has_bias:
            self.bias, self.bias_rate = setup.state((routing.experts,), "bias"), routing.bias_rate
            self.state_figures = routing.load_figures if routing.bias_rate else ()
        width = routing.experts + routing.choices * self.preselects
        self.run = self.per_rank(mesh, self.local, [mesh.hidden], Output(ROWS, ms.float32, lambda x: (x[0], width)))
        self.choose, self.balance = _Choose(setup, routing, route_split), _Balance(setup, routing)

    def construct(
        self, x: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        scored = self.run.with_seeds(seeds, x)
        return self.choose(scored, lengths), self.balance(scored, lengths, row_weights)

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        """Return the logits, followed by the chosen experts where those are not simply the largest."""
        logits = ops.cast(self.gate(ops.cast(x, self.router_dtype), weights), ms.float32)
        if not self.preselects:
            return self.holders.gather(logits)
        scores = _scores(logits, self.is_sigmoid)
        chosen = self.preselect(ops.stop_gradient(scores + weights["bias"] if self.has_bias else scores))
        return self.holders.gather(ops.concat((logits, ops.stop_gradient(ops.cast(chosen, ms.float32))), 1))

    def update_state(self, figures: Tensor) -> Any:
        return add_into(self.bias, bias_step(figures) * self.bias_rate)
