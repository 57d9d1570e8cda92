"""Checking the keys of the classes that a recipe names, such as its optimiser and callbacks, without building them."""

from mindtrain import registry
from mindtrain.config.offload import offload_problems
from mindtrain.config.sections import Recipe
from mindtrain.errors import Problems
from mindtrain.training.hooks import require_known_hooks
from mindtrain.training.optimizers.rates import group_rate_problems


def component_problems(recipe: Recipe) -> list[str]:
    problems = Problems()
    # The last entry of each names the arguments that the class is given by us, and not by the recipe.
    components = [
        ("trainer", recipe.trainer, "trainer", ("job",)),
        ("wrapper", recipe.runner_wrapper, "runner_wrapper", ("parts",)),
        ("optimizer", recipe.optimizer, "optimizer", ("weights", "kernels", "mesh")),
        ("processor", recipe.processor, "processor", ()),
        *(("callback", callback, f"callbacks.{index}", ()) for index, callback in enumerate(recipe.callbacks)),
    ]
    for kind, component, key, provided in components:
        with problems.collect():
            registry.options(kind, component, key, provided)
            if kind == "callback":
                require_known_hooks(registry.lookup(kind, component.type, key), key)
    problems.add(*offload_problems(recipe), *group_rate_problems(recipe))
    return problems.found
