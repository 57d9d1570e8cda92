"""The MoE router: which experts each token goes to, with what weight, and how unbalanced that is.

Every rank that shares a row routes the whole row, which costs only a gather of logits.
Capacity and balance are therefore properties of a row, and do not change with the layout.
"""

import math
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.kernels.routing import ExpectedCost, TopSoftmax
from mindtrain.layers.base import Layer, Weights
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


BALANCE = Output(EVERY_RANK, ms.float32)


class _Routed(nn.Cell):
    """Per-rank code shared by the two users of the logits. The compiler merges what both compute."""

    def __init__(self, setup: Setup, routing: Routing) -> None:
        super().__init__()
        self.experts, self.choices = routing.experts, routing.choices
        self.columns = Tensor(np.arange(setup.rows.seq_length, dtype=np.int32).reshape(1, -1, 1))

    def top(self, logits: Tensor) -> Tensor:
        return ops.stop_gradient(largest(logits, self.choices)[1])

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

    def local(self, logits: Tensor, lengths: Tensor) -> Tensor:
        if self.normalise:
            weights, chosen = self.top_softmax(logits)
            chosen = ops.stop_gradient(chosen)
        else:
            chosen = self.top(logits)
            weights = ops.gather_elements(ops.Softmax()(logits), 1, chosen)
        if self.drops:
            kept = self.within_capacity(weights, chosen, lengths)
            weights = weights * ops.stop_gradient(ops.gather_elements(kept.reshape(logits.shape), 1, chosen))
        if self.scale != 1:
            weights = weights * self.scale
        return self.holders.own_part(ops.concat((weights, ops.cast(chosen, ms.float32)), 1))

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

    A column for each expert follows: experts x the share of a row's tokens that choose it, as a mean over rows.
    """

    def __init__(self, setup: Setup, routing: Routing) -> None:
        super().__init__(setup, routing)
        mesh, layout = setup.mesh, setup.mesh.layout
        self.parts, self.over_batch = routing.balance_parts, routing.balance_over_batch
        self.factor, self.expected_cost = routing.experts / mesh.row.size, ExpectedCost()
        self.data_shards = mesh.group(layout.dp if self.over_batch else 1, stride=mesh.row.size)
        shares = BALANCE._replace(shape=lambda *_: (layout.stage_ranks, 1 + routing.experts))
        self.run = mesh.per_rank(self.local, [ROWS, ROWS, ROWS], shares)

    def construct(self, logits: Tensor, lengths: Tensor, row_weights: Tensor) -> Tensor:
        return self.run(logits, lengths, row_weights)

    def local(self, logits: Tensor, lengths: Tensor, row_weights: Tensor) -> Tensor:
        by_part = (lengths.shape[0], self.parts, -1)
        counts = total(self.assigned(self.top(logits), lengths).reshape(by_part + (self.experts,)), 2, True)
        # What follows from the lengths alone is the same in every layer, so the compiler works it out once.
        real = self.real(lengths).reshape(by_part + (1,))
        assignments = total(real, 2, True) * self.choices
        # Dividing by the whole row's length weights each part by its real tokens.
        token_weights = (row_weights * self.factor / ops.maximum(ops.cast(lengths, ms.float32), 1.0)).reshape(
            -1, 1, 1, 1
        )
        load = total(counts * token_weights, (0, 1, 2)).reshape(1, -1)
        if self.over_batch:
            counts = self.data_shards.sum(total(counts, 0, True))
            assignments = total(counts, 3, True)
        costs = counts * (real * (token_weights / ops.maximum(assignments, 1.0)))
        loss = self.expected_cost(logits, ops.stop_gradient(costs.reshape(logits.shape)))[0]
        return ops.concat((loss, ops.stop_gradient(load)), 1)


class Tally(Layer):
    """Appends a layer's balance loss and loads to those of the `earlier` layers, so that one tensor crosses stages.

    That tensor has one width from the second layer on, so that the layers in the middle can share a graph.
    The last returns the sum of the losses, followed by every layer's loads.
    """

    def __init__(self, setup: Setup, experts: int, earlier: int, layers: int) -> None:
        super().__init__()
        self.experts, self.is_last, self.room = experts, earlier == layers - 1, (layers - 1) * (1 + experts)
        # The first layer has no use for a tally, and the second is handed the first's columns alone.
        self.arriving = (0, 1 + experts, self.room)[min(earlier, 2)]
        width = 1 + layers * experts if self.is_last else self.room
        tally = BALANCE._replace(shape=lambda *_: (setup.mesh.layout.stage_ranks, width))
        self.run = setup.mesh.per_rank(self.local, [BALANCE.split, BALANCE.split], tally)

    def construct(self, earlier: Tensor, own: Tensor) -> Tensor:
        return self.run(earlier, own)

    def local(self, earlier: Tensor, own: Tensor) -> Tensor:
        if self.arriving < self.room:
            earlier = ops.concat((ops.zeros((1, self.room - self.arriving), earlier.dtype), earlier), 1)
        if not self.is_last:
            return ops.concat((narrow(earlier, 1, 1 + self.experts, self.room - 1 - self.experts), own), 1)
        losses, loads = split(ops.concat((earlier, own), 1).reshape(-1, 1 + self.experts), (1, self.experts), 1)
        return ops.concat((total(losses, 0, True), ops.stop_gradient(loads).reshape(1, -1)), 1)


class Router(Layer):
    """Returns the routes, split as `route_split`, and each rank's share of the balance loss and the loads."""

    def __init__(self, setup: Setup, hidden_size: int, routing: Routing, route_split: Split) -> None:
        super().__init__()
        mesh = setup.mesh
        self.holders, self.router_dtype = mesh.token_holders, setup.precision.router
        self.gate = Linear(setup, "", hidden_size, routing.experts, dtype=self.router_dtype, role=Role.ROUTER)
        logits = Output(ROWS, ms.float32, lambda x: (x[0], routing.experts))
        self.run = self.per_rank(mesh, self.local, [mesh.hidden], logits)
        self.choose, self.balance = _Choose(setup, routing, route_split), _Balance(setup, routing)

    def construct(self, x: Tensor, lengths: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.run(x)
        return self.choose(logits, lengths), self.balance(logits, lengths, row_weights)

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        logits = self.gate(ops.cast(x, self.router_dtype), weights)
        return self.holders.gather(ops.cast(logits, ms.float32))
