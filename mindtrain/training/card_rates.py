"""The rates that a card is assumed to reach, and the time that they give a collective. No card has checked them."""

from dataclasses import dataclass, replace

from mindtrain.parallel.cards import full_chip_name
from mindtrain.parallel.layout import CARDS_A_SERVER
from mindtrain.training.throughput import quoted_peak

_PASSES = {"AllGather": 1, "ReduceScatter": 1, "AllReduce": 2, "Broadcast": 2}
"""How many times a collective passes each rank's share round. The last two scatter, and then gather."""


@dataclass(frozen=True)
class CardRates:
    """Rates are in operations or bytes a second. The defaults are a 910B2's, in a server of eight."""

    peak_flops: float = 354e12
    matmul_efficiency: float = 0.75
    attention_efficiency: float = 0.45
    memory: float = 1.2e12
    launch_seconds: float = 15e-6
    link: float = 20e9
    """To each other card of a server, in each direction. The cards are a full mesh, so a pair has one link of seven."""
    network: float = 20e9
    """From one card to all those of other servers together."""
    host_link: float = 25e9
    """Between a card and its host's pinned memory, in each direction."""

    def transfer_seconds(self, size: float, crosses_servers: bool) -> float:
        """Return the time of a Send of `size` bytes."""
        return size / (self.network if crosses_servers else self.link)

    def collective_seconds(self, kind: str, size: float, ranks: int, stride: int = 1) -> float:
        """Return the time of a collective among `ranks` cards that are `stride` apart, from a server's first.

        `size` is the larger of one rank's input and output, in bytes. `kind` is the operator's name, and any other
        than those of `_PASSES` is taken for an all-to-all.
        """
        near = min(ranks, -(-CARDS_A_SERVER // stride))
        share, far = size / ranks, ranks - near
        if kind not in _PASSES:
            return max(share / self.link * (near > 1), share * far / self.network)
        # The cards of a server divide the data among them, and each exchanges its part with the other servers.
        return _PASSES[kind] * (size / near / self.link * (near > 1) + share * far / near / self.network)


def rates_of(chip: str) -> CardRates:
    """Return a chip's rates. Only its peak and its memory differ from a 910B2's, for want of figures for the rest."""
    name, rates = full_chip_name(chip), CardRates()
    # The 910B1 is the default chip, and within 3% of the 910B2, so one set of rates serves for both.
    if name != "Ascend910B1" and (peak := quoted_peak(name)):
        rates = replace(rates, peak_flops=peak * 1e12)
    # The 910B4 of 32 GB is reported to have half the bandwidth.
    return replace(rates, memory=rates.memory / 2) if name == "Ascend910B4" else rates
