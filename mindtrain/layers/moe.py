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
from mindtrain.kernels.swiglu import swiglu
from mindtrain.layers.router import Router, Routing
from mindtrain.layers.setup import Setup
from mindtrain.parallel.group import Group
from mindtrain.parallel.mesh import EVERY_EXPERT_RANK, EVERY_RANK, Output, Split


class _UnevenAllToAll(nn.Cell):
    """An all-to-all whose sizes depend on the routing."""

    def __init__(self, peers: Group, assumes_balance: bool) -> None:
        super().__init__()
        self.peers, self.assumes_balance = peers, assumes_balance

    def sizes(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """From [peers, experts each] row counts, return the rows to send to and expect from each peer, on the host."""
        counts = ops.cast(counts, ms.int64)
        sending, arriving = counts.sum(1), self.peers.all_to_all(counts, 0, 0).sum(1)
        return ops.stop_gradient(ops.MoveTo()(sending, "CPU", True)), ops.stop_gradient(
            ops.MoveTo()(arriving, "CPU", True)
        )

    def construct(self, rows: Tensor, width: int, sending: Tensor, arriving: Tensor) -> Tensor:
        if not self.assumes_balance:
            return self.peers.all_to_all_rows(rows, width, sending, arriving)
        return (
            rows if rows.size % self.peers.size else self.peers.all_to_all(rows.reshape(-1), 0, 0).reshape(rows.shape)
        )


def _weights_and_experts(routes: Tensor) -> tuple[Tensor, Tensor]:
    weights, chosen = ops.Split(1, 2)(routes)
    return weights, ops.stop_gradient(ops.cast(chosen, ms.int32))


class Experts(nn.Cell):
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
        self.fused = setup.kernels.fuses("The experts' grouped matmul", limits)
        if self.fused:
            self.permutation = token_permutation.FusedPermutation(held)
            self.matmul = grouped_matmul.FusedGroupedMatmul()
        elif layout.ep == 1:
            tokens = layout.micro_rows * setup.rows.seq_length // layout.cp
            self.permutation = token_permutation.PortablePermutation(held, tokens * routing.choices)
            self.matmul = grouped_matmul.PortableGroupedMatmul()
        else:
            raise InputError("parallel_config.expert_parallel: above 1 it needs the fused grouped matmul.")
        self.activation = swiglu(setup.kernels)

        self.tokens, self.peers, self.held = mesh.tokens, mesh.group(layout.ep), held
        if layout.ep > 1:
            self.dispatch = token_permutation.FusedPermutation(routing.experts)
            self.all_to_all = _UnevenAllToAll(self.peers, setup.kernels.assumes_balance)
            self.resort = token_permutation.SortRows()
            # Zero tokens that visit every expert. The kernels take an empty group, but not a rank with no rows at all.
            visits = np.arange(math.ceil(routing.experts / routing.choices) * routing.choices)
            visits = visits.reshape(-1, routing.choices) % routing.experts
            self.visits = Tensor(np.hstack([np.zeros_like(visits), visits]), ms.float32)
        by_expert, by_width = ("ep", None) if layout.ep > 1 else (None, "mp")
        self.gate_up = setup.matrix((routing.experts, hidden_size, 2, width), (by_expert, None, None, by_width))
        self.down = setup.matrix((routing.experts, width, hidden_size), (by_expert, by_width, None))

        per_assignment = (
            (2 * hidden_size + 3 * width) / layout.mp if layout.ep > 1 else 2 * hidden_size + 3 * width / layout.mp
        )
        self.kept_bytes = self.passing_bytes = setup.activation_bytes(routing.choices * per_assignment)
        self.gate_up.is_reshaped = True

        self.route_split: Split = EVERY_RANK if layout.ep > 1 else (("dp", "cp"), None)
        hidden, routes = (EVERY_EXPERT_RANK,) * 2 if layout.ep > 1 else (mesh.hidden, self.route_split)
        inputs = [hidden, routes, self.gate_up.spec.split, self.down.spec.split]
        self.run = mesh.per_rank(self.local, inputs, Output(hidden, setup.precision.compute))

    def construct(self, x: Tensor, routes: Tensor) -> Tensor:
        return self.run(x, routes, self.gate_up, self.down)

    def local(self, x: Tensor, routes: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        if self.peers.size == 1:
            return self.tokens.reduce(self.mix(self.tokens.gather(x), *_weights_and_experts(routes), gate_up, down))
        padded = ops.concat((x, ops.zeros((self.visits.shape[0], x.shape[1]), x.dtype)))
        mixed = self.mix_remotely(padded, *_weights_and_experts(ops.concat((routes, self.visits))), gate_up, down)
        return ops.narrow(mixed, 0, 0, x.shape[0])

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        rows, groups, slots = self.permutation.permute(x, chosen)
        return self.permutation.unpermute(self.apply_experts(rows, groups, gate_up, down), slots, weights)

    def apply_experts(self, rows: Tensor, groups: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        wide = self.matmul(rows, gate_up.reshape(gate_up.shape[:2] + (-1,)), groups)
        return self.matmul(self.activation(wide), down, groups)

    def mix_remotely(self, x: Tensor, weights: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        rows, _, slots = self.dispatch.permute(x, chosen)
        counts = self.dispatch.count(chosen).reshape(self.peers.size, self.held)
        sending, arriving = self.all_to_all.sizes(counts)
        # Each row travels with the number, among its new rank's experts, of the one that it is for.
        wanted = self.dispatch.sort(ops.cast(chosen % self.held, ms.float32).reshape(-1, 1), chosen.reshape(-1))[0]
        wanted = ops.stop_gradient(ops.cast(self.all_to_all(ops.stop_gradient(wanted), 1, sending, arriving), ms.int32))
        visitors, seats = self.resort(self.all_to_all(rows, x.shape[1], sending, arriving), wanted)
        results = self.apply_experts(visitors, self.permutation.groups(wanted), gate_up, down)
        returned = self.all_to_all(
            self.permutation.unsort(results, ops.stop_gradient(seats)), x.shape[1], arriving, sending
        )
        return self.dispatch.unpermute(returned.reshape(rows.shape), slots, weights)


class MixtureOfExperts(nn.Cell):
    """Returns the layer's output and each rank's share of its balance loss."""

    def __init__(self, setup: Setup, hidden_size: int, width: int, routing: Routing) -> None:
        super().__init__()
        self.experts = Experts(setup, hidden_size, width, routing)
        self.router = Router(setup, hidden_size, routing, self.experts.route_split)

    def construct(self, x: Tensor, lengths: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        routes, balance = self.router(x, lengths, row_weights)
        return self.experts(x, routes), balance
