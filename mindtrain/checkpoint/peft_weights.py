"""A PEFT folder's tensors as our weights."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mindtrain.adapters.sites import Site, is_head_tied, sites_of, targets_among
from mindtrain.checkpoint.importing import ImportedWeights
from mindtrain.checkpoint.peft_folder import DIR_KEY, ROWS, TABLE_A, TABLE_B, WEIGHTS_FILE, A, B, peft_tensors
from mindtrain.checkpoint.sources import specs_of
from mindtrain.checkpoint.tensor_file import StoredTensor
from mindtrain.errors import InputError
from mindtrain.layers.weights import Role
from mindtrain.models.adaptation import EMBEDDING, HEAD, PeftAdapter, new_rows_of
from mindtrain.models.base import Model
from mindtrain.parallel.slices import Region, as_index


def kinds_of(site: Site) -> tuple[str, str]:
    """Return what PEFT calls the site's A and B. Those are [rank, inputs] and [outputs, rank]."""
    return (TABLE_A, TABLE_B) if site.role is Role.EMBEDDING else (A, B)


def _factor(tensors: list[StoredTensor], rows: np.ndarray | slice, theirs: str, ours: str) -> np.ndarray:
    stacked = np.stack([tensor.read()[rows] for tensor in tensors])
    return np.einsum(f"e{theirs}->{ours}", stacked)


class PeftWeights:
    def __init__(self, adapter: PeftAdapter, model: Model) -> None:
        plan, specs, sites = model.adaptation, specs_of(model), sites_of(model)
        assert plan.lora
        self.folder, self._path = adapter.folder, adapter.folder / WEIGHTS_FILE
        self._tensors, whole = peft_tensors(adapter.folder)
        self.added: dict[str, Callable[[], np.ndarray]] = {}
        rank = plan.lora.lora_rank
        for target in targets_among(sites, plan.targets):
            site = target.site
            (a_kind, b_kind), (a_axes, b_axes) = kinds_of(site), site.factor_axes
            a, b = self._of(site, a_kind, rank, site.inputs), self._of(site, b_kind, site.module_outputs, rank)
            self.added[target.a] = partial(_factor, a, slice(None), "ri", a_axes)
            self.added[target.b] = partial(_factor, b, site.module_rows, "or", b_axes)
        for site in (site for site in sites if site.name in plan.new_rows and site.modules[0] in adapter.token_modules):
            if (name := new_rows_of(site.name)) in specs:
                self.added[name] = self._of(site, ROWS, *specs[name].shape)[0].read
        wanted = {name: specs[name] for name in (*plan.trained, *plan.carried)}
        tables = {site.name: f"{site.modules[0]}.weight" for site in sites if site.name in (EMBEDDING, HEAD)}
        if is_head_tied(model, sites) and tables[HEAD] in whole:
            whole.setdefault(tables[EMBEDDING], whole[tables[HEAD]])
        # A reward head that the folder lacks starts as it would without the adapter.
        self.whole = ImportedWeights(model, whole, self._path, wanted) if wanted else None
        if self.whole:
            self.whole.specs = {name: spec for name, spec in wanted.items() if name not in self.whole.absent}
        elif whole:
            raise InputError(f"{DIR_KEY}: {self._path} holds {next(iter(whole))}, which modules_to_save does not name.")

    def _of(self, site: Site, kind: str, *shape: int) -> list[StoredTensor]:
        """Return the tensor of each of the site's modules."""
        found = []
        for module in site.modules:
            names = (name for name in (module, *site.other_modules[:1]) if (name, kind) in self._tensors)
            if (name := next(names, None)) is None:
                raise InputError(f"{DIR_KEY}: {self._path} lacks {module}.{kind}.")
            found.append(tensor := self._tensors[name, kind])
            if tensor.shape != shape:
                raise InputError(
                    f"{DIR_KEY}: {tensor.name} is {list(tensor.shape)}, but this model at the adapter's rank needs "
                    f"{list(shape)}. Check that pretrained_model_dir is the model that it was trained on."
                )
        return found

    def read(self, name: str, region: Region) -> np.ndarray:
        return np.ascontiguousarray(self.added[name]()[as_index(region)])
