"""A mixture of SwiGLU experts.

Without expert parallelism every expert's width is split over the tensor-parallel group, like a dense
MLP's. With it, each rank holds whole experts, and tokens travel to them by all-to-all.
"""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.errors import InputError
from mindtrain.kernels import grouped_matmul, token_permutation
from mindtrain.kernels.dropout import token_keys
from mindtrain.kernels.swiglu import swiglu
from mindtrain.layers.base import SEEDS, Layer, Weights
from mindtrain.layers.linear import GroupedLinear
from mindtrain.layers.norm import Add
from mindtrain.layers.router import Router, Routing
from mindtrain.layers.setup import Setup
from mindtrain.operators import narrow, split_evenly, total
from mindtrain.parallel.group import Group
from mindtrain.parallel.mesh import EVERY_EXPERT_RANK, EVERY_RANK, ROWS, Output, Split

_EXCHANGED_COPIES = 2.5
"""An allowance, in copies of a layer's rows, for what more the compiler keeps under expert parallelism."""


class _UnevenAllToAll(nn.Cell):
    """An all-to-all whose sizes depend on the routing."""

    def __init__(self, peers: Group, assumes_balance: bool) -> None:
        super().__init__()
        self.peers, self.assumes_balance = peers, assumes_balance

    def sizes(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """From [peers, experts each] row counts, return the rows to send to and expect from each peer, on the host."""
        sending = ops.cast(total(counts, 1), ms.int64)
        arriving = self.peers.all_to_all(sending, 0, 0)
        # Both are read at one point, so that the host waits once.
        both = ops.depend(sending, arriving), arriving
        return tuple([ops.stop_gradient(ops.MoveTo()(sizes, "CPU", True)) for sizes in both])

    def construct(self, rows: Tensor, width: int, sending: Tensor, arriving: Tensor) -> Tensor:
        if not self.assumes_balance:
            return self.peers.all_to_all_rows(rows, width, sending, arriving)
        return (
            rows if rows.size % self.peers.size else self.peers.all_to_all(rows.reshape(-1), 0, 0).reshape(rows.shape)
        )


def _gates_and_experts(routes: Tensor) -> tuple[Tensor, Tensor]:
    gates, chosen = split_evenly(routes, 2, 1)
    return gates, ops.stop_gradient(ops.cast(chosen, ms.int32))


class Experts(Layer):
    """Takes tokens with their routes, and returns the weighted sum of the experts' outputs."""

    def __init__(self, setup: Setup, hidden_size: int, width: int, routing: Routing) -> None:
        super().__init__()
        mesh, layout = setup.mesh, setup.mesh.layout
        held = routing.experts // layout.ep
        limits = {
            f"{routing.choices} experts a token are more than {token_permutation.MAX_FUSED_CHOICES}": (
                routing.choices > token_permutation.MAX_FUSED_CHOICES
            ),
            f"{held} experts a rank are more than {grouped_matmul.MAX_FUSED_EXPERTS:,}": (
                held > grouped_matmul.MAX_FUSED_EXPERTS
            ),
            f"an expert is wider than {grouped_matmul.MAX_FUSED_WIDTH:,}": (
                max(hidden_size, 2 * width) > grouped_matmul.MAX_FUSED_WIDTH
            ),
        }
        matmul: type[nn.Cell]
        self.fused = setup.kernels.fuses("The experts' grouped matmul", limits)
        if self.fused:
            self.permutation = token_permutation.FusedPermutation(held)
            matmul = grouped_matmul.FusedGroupedMatmul
        elif layout.ep == 1:
            self.permutation = token_permutation.PortablePermutation(held, setup.tokens * routing.choices)
            matmul = grouped_matmul.PortableGroupedMatmul
            # Each block of rows is given its own float32 copy of its expert's three matrices.
            self.copied_weight_bytes = self.permutation.blocks * 3 * hidden_size * width * 4
        else:
            raise InputError("parallel_config.expert_parallel: above 1 it needs the fused grouped matmul.")
        self.activation = swiglu(setup.kernels)

        self.tokens, self.peers, self.held = mesh.tokens, mesh.group(layout.ep), held
        if layout.ep > 1:
            self.dispatch = token_permutation.FusedPermutation(routing.experts)
            self.all_to_all = _UnevenAllToAll(self.peers, setup.kernels.assumes_balance)
            self.resort = token_permutation.SortRows()
            # Tokens of zeros go to every expert. The kernels take an empty group, but not a rank with no rows at all.
            fillers = np.arange(math.ceil(routing.experts / routing.choices) * routing.choices)
            fillers = fillers.reshape(-1, routing.choices) % routing.experts
            self.fillers = Tensor(np.hstack([np.zeros_like(fillers), fillers]), ms.float32)
        stack = routing.experts, routing.choices
        self.gate_up = GroupedLinear(setup, ("gate", "up"), hidden_size, width, "column", *stack, matmul())
        self.down = GroupedLinear(setup, ("down",), width, hidden_size, "row", *stack, matmul())

        per_assignment = (
            (2 * hidden_size + 3 * width) / layout.mp if layout.ep > 1 else 2 * hidden_size + 3 * width / layout.mp
        )
        self.kept_bytes = self.passing_bytes = setup.activation_bytes(routing.choices * per_assignment)
        if layout.ep > 1:
            self.kept_bytes += setup.activation_bytes(routing.choices * _EXCHANGED_COPIES * hidden_size / layout.mp)
        self.experts_a_token = routing.choices

        self.route_split: Split = EVERY_RANK if layout.ep > 1 else (("dp", "cp"), None)
        hidden, routes = (EVERY_EXPERT_RANK,) * 2 if layout.ep > 1 else (mesh.hidden, self.route_split)
        mixed, self.length = Output(hidden, setup.precision.compute), setup.rows.seq_length
        self.run = self.per_rank(mesh, self.local, [hidden, routes], mixed, seeds=routes)
        self.route_holders = mesh.row if layout.ep > 1 else mesh.context
        keys = Output(self.route_split, ms.float32, lambda seeds: (seeds[0] * setup.rows.seq_length, 1))
        self.run_keys = mesh.per_rank(self.local_keys, [ROWS], keys)

    def construct(self, x: Tensor, routes: Tensor, seeds: Tensor | None = None) -> Tensor:
        if self.run.needs_seeds and seeds is not None:
            return self.run.with_seeds(self.run_keys(seeds), x, routes)
        return self.run(x, routes)

    def local_keys(self, seeds: Tensor) -> Tensor:
        """An expert's row has no place in a sequence, so it carries its token's key. Only floats can be permuted."""
        return ops.cast(self.route_holders.own_part(token_keys(seeds, self.length)), ms.float32)

    def local(self, weights: Weights, x: Tensor, routes: Tensor) -> Tensor:
        if self.peers.size == 1:
            return self.tokens.reduce(self.mix(weights, self.tokens.gather(x), *_gates_and_experts(routes)))
        mixed = self.mix_remotely(weights, self.padded(x), *_gates_and_experts(ops.concat((routes, self.fillers))))
        return narrow(mixed, 0, 0, x.shape[0])

    def padded(self, x: Tensor) -> Tensor:
        return ops.concat((x, ops.zeros((self.fillers.shape[0], x.shape[1]), x.dtype)))

    def mix(self, weights: Weights, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        rows, groups, slots = self.permutation.permute(x, chosen)
        keys = self.permutation.permute(ops.stop_gradient(weights[SEEDS]), chosen)[0] if SEEDS in weights else None
        return self.permutation.unpermute(self.apply_experts(weights, rows, groups, keys), slots, gates)

    def apply_experts(self, weights: Weights, rows: Tensor, groups: Tensor, keys: Tensor | None) -> Tensor:
        return self.down(self.activation(self.gate_up(rows, weights, groups, keys)), weights, groups, keys)

    def mix_remotely(self, weights: Weights, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        rows, _, slots = self.dispatch.permute(x, chosen)
        counts = self.dispatch.count(chosen).reshape(self.peers.size, self.held)
        sending, arriving = self.all_to_all.sizes(counts)
        # Each row travels with the number, among its new rank's experts, of the one that it is for.
        wanted = self.dispatch.sort(ops.cast(chosen % self.held, ms.float32).reshape(-1, 1), chosen.reshape(-1))[0]
        wanted = ops.stop_gradient(ops.cast(self.all_to_all(ops.stop_gradient(wanted), 1, sending, arriving), ms.int32))
        arrived, order = self.resort(self.all_to_all(rows, x.shape[1], sending, arriving), wanted)
        keys = None
        if SEEDS in weights:
            keys = ops.stop_gradient(self.dispatch.sort(self.padded(weights[SEEDS]), chosen)[0])
            keys = self.resort(ops.stop_gradient(self.all_to_all(keys, 1, sending, arriving)), wanted)[0]
        results = self.apply_experts(weights, arrived, self.permutation.groups(wanted), keys)
        returned = self.all_to_all(
            self.permutation.unsort(results, ops.stop_gradient(order)), x.shape[1], arriving, sending
        )
        return self.dispatch.unpermute(returned.reshape(rows.shape), slots, gates)


class MixtureOfExperts(Layer):
    """Returns the layer's output and each rank's share of the router's figures. Every token goes to `shared` too."""

    def __init__(
        self, setup: Setup, hidden_size: int, width: int, routing: Routing, shared: nn.Cell | None = None
    ) -> None:
        super().__init__()
        self.experts = Experts(setup, hidden_size, width, routing)
        self.router = Router(setup, hidden_size, routing, self.experts.route_split)
        self.has_shared = shared is not None
        if shared is not None:
            self.shared, self.add = shared, Add(setup, Output(setup.mesh.hidden, setup.precision.compute))

    def construct(
        self, x: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        routes, balance = self.router(x, lengths, row_weights, seeds)
        mixed = self.experts(x, routes, seeds)
        return self.add(self.shared(x, seeds), mixed) if self.has_shared else mixed, balance
