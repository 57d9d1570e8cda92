"""Working out, from a recipe, which of a model's weights are frozen and what is added to it."""

from mindtrain.adapters.matching import Tensors, chosen_sites, frozen_by, imported_sites, saved_by
from mindtrain.adapters.names import Names, module_of
from mindtrain.adapters.sites import Site, is_head_tied, sites_of
from mindtrain.config.adapters import KEY
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.weights import Role, stored_name, stored_specs
from mindtrain.models.adaptation import EMBEDDING, HEAD, Adaptation, PeftAdapter, table_of
from mindtrain.models.base import Model
from mindtrain.models.selection import ModelChoice


def plan_adaptation(model: Model, recipe: Recipe, choice: ModelChoice) -> tuple[Adaptation, set[str]]:
    """Return the adaptation, and the stored names of the frozen weights. Added weights are among them, if frozen."""
    weights = [weight for weight in model.get_parameters() if weight.spec.role is not Role.CACHE]
    specs = {name: spec for weight in weights for name, spec in stored_specs(weight).items()}
    frozen = {
        name
        for weight in weights
        if not weight.requires_grad and weight.spec.role is not Role.STATE
        for name in stored_specs(weight)
    }
    if not (recipe.pet_config or recipe.freeze or choice.vocabulary.new_ids):
        return Adaptation(), frozen

    names, sites = Names(model), sites_of(model)
    tables = {site.place: site for site in sites if site.name in (EMBEDDING, HEAD)}
    is_tied = is_head_tied(model, sites)
    tensors = {name: names.tensors(name, is_tied) for name in specs}
    frozen |= frozen_by(recipe.freeze, tensors)
    plan = Adaptation(vocabulary=choice.vocabulary)
    if recipe.pet_config:
        new = {name for name, spec in specs.items() if spec.is_new}
        plan = _with_lora(plan, recipe, choice.adapter, sites, tensors, frozen, new)
        if choice.adapter and choice.adapter.unties and is_tied:
            raise InputError(f"{KEY}.adapter_dir: it unties the head from the embedding, which this family cannot do.")
        frozen |= {f"{site.name}.lora_{factor}" for site in sites if site.weight in frozen for factor in "ab"}
        frozen |= specs.keys() - set(plan.trained)

    with_rows = list(tables) if recipe.new_tokens else _with_imported_rows(choice.adapter, tables, is_tied)
    held_as = {place: table_of(EMBEDDING if is_tied else place) for place in with_rows}
    plan = plan.model_copy(update={"new_rows": tuple(place for place in with_rows if held_as[place] in frozen)})
    _require_one_embedding(model, plan)
    return plan, frozen


def _with_lora(
    plan: Adaptation,
    recipe: Recipe,
    adapter: PeftAdapter | None,
    sites: list[Site],
    tensors: Tensors,
    frozen: set[str],
    new: set[str],
) -> Adaptation:
    """`new` are the weights that start at random, as a reward head does. Those always train."""
    config = recipe.pet_config
    assert config
    of_new = [module_of(tensors[name][0][0]) for name in sorted(new)]
    asked = adapter.modules_to_save if adapter else config.modules_to_save
    trained, saved_modules = saved_by([*asked, *of_new], tensors)
    if both := sorted(trained & frozen):
        raise InputError(f"{KEY}: {tensors[both[0]][0][0]} must train and be saved with the adapter, but it is frozen.")
    carried: set[str] = set()
    if adapter:
        chosen = imported_sites(adapter.modules, sites)
        # PEFT saves a table that it has adapted or grown, under either name of a tied one.
        tables = (site for site in sites if site.name in (EMBEDDING, HEAD) and site.modules[0] in adapter.whole_modules)
        carried = {site.weight if site.weight in tensors else table_of(EMBEDDING) for site in tables} - trained
    else:
        # A tied head is the embedding's weight, and so trains whole along with it.
        left_alone = frozen | trained | ({table_of(HEAD)} - tensors.keys() if table_of(EMBEDDING) in trained else set())
        chosen = [site for site in chosen_sites(config, sites) if site.weight not in left_alone]
    if not chosen:
        raise InputError(f"{KEY}.target_modules: all that it matches is excluded, frozen or in modules_to_save.")
    return Adaptation(
        lora=adapter.lora if adapter else config.lora,
        targets=tuple(site.name for site in chosen),
        trained=tuple(sorted(trained)),
        saved_modules=tuple(sorted(saved_modules)),
        carried=tuple(sorted(carried)),
        vocabulary=plan.vocabulary,
    )


def _with_imported_rows(adapter: PeftAdapter | None, tables: dict[str, Site], is_tied: bool) -> list[str]:
    found = [place for place, site in tables.items() if adapter and site.modules[0] in adapter.token_modules]
    return list(tables) if found and is_tied else found


def _require_one_embedding(model: Model, plan: Adaptation) -> None:
    """Multi-token prediction looks tokens up a second time, where no term is added."""
    cells = (cell for _, cell in model.cells_and_names() if isinstance(cell, Embedding))
    lookups = sum(stored_name(cell.weight) == table_of(EMBEDDING) for cell in cells)
    if lookups > 1 and EMBEDDING in (*plan.targets, *plan.new_rows):
        key = f"{KEY}.target_modules" if EMBEDDING in plan.targets else "new_tokens"
        raise InputError(
            f"{key}: a frozen embedding cannot be adapted beside multi-token prediction. "
            "Train the whole embedding, or set num_nextn_predict_layers to 0."
        )
