"""From a training recipe and a number of devices to the layouts that fit, or to the reason why none does."""

import itertools

from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import MindtrainError
from mindtrain.parallel.layout import PARTITION_RULE, can_partition
from mindtrain.planning.default_recipe import default_global_batch
from mindtrain.planning.plan import Plan
from mindtrain.planning.remedies import fits_with_lora
from mindtrain.planning.search import MOST_DEVICES, Search, without_layout
from mindtrain.planning.subject import Subject
from mindtrain.training.job import prepare_job


class NothingFits(MindtrainError):
    def __init__(self, problem: str, smallest_devices: int | None) -> None:
        super().__init__(problem)
        self.smallest_devices = smallest_devices


class Layouts:
    """The layouts of one recipe. With no `global_batch`, each size of cluster has the default recipe's."""

    def __init__(
        self, recipe: Recipe, chip: str, global_batch: int | None = None, micro_rows: int | None = None
    ) -> None:
        job = prepare_job(with_overrides(recipe, without_layout(recipe)), 1, chip, reads_inputs=False)
        job.problems.raise_any()
        self.subject, self.seq_length = Subject.of(job), job.rows.seq_length
        self._search, self._global_batch = Search(job, global_batch or 1, chip, micro_rows), global_batch

    def best(self, devices: int, count: int = 1) -> list[Plan]:
        """Return up to `count` plans, quickest first. Raise `NothingFits` if there is none."""
        search = self._search_on(devices)
        if plans := list(itertools.islice(search.ranked(devices), count)):
            return plans
        if self._global_batch:
            smallest = search.smallest_cluster()
            advice = f"The smallest cluster that fits has {smallest}."
        else:
            # A batch that grows with the cluster rules out no size, and trying every number of servers takes minutes.
            sizes = (2**power for power in range(MOST_DEVICES.bit_length()))
            smallest = next((size for size in sizes if self._search_on(size).fits_on(size)), None)
            advice = f"The smallest power of two that fits is {smallest}."
        if not smallest:
            advice = f"Nor does any of up to {MOST_DEVICES:,}."
        if fits_with_lora(search, devices):
            advice += f" With --pet_config.pet_type lora, it would fit on {devices}."
        rules = "Data shards must divide the global batch, and each needs a row for every pipeline stage."
        raise NothingFits(
            f"No layout of {devices} {search.chip} device(s) fits {self.subject} at a global batch of "
            f"{search.global_batch}. {advice} {rules}" + ("" if can_partition(devices) else f" {PARTITION_RULE}"),
            smallest,
        )

    def _search_on(self, devices: int) -> Search:
        return self._search.at_global_batch(self._global_batch or default_global_batch(devices))
