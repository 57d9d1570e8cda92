"""A model or a task that breaks its contract is refused by name, and one that keeps it is taken as it is written."""

import mindspore as ms
import pytest
from helpers import cpu_engine, random_samples, ready_job, small_recipe

from mindtrain import registry
from mindtrain.errors import InputError
from mindtrain.layers.base import Layer
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.linear import Linear
from mindtrain.models import LlamaForCausalLM
from mindtrain.tasks import CausalLanguageModelling, Figure
from mindtrain.training.run_record import model_record


@pytest.fixture
def recipe_with(tmp_path, monkeypatch):
    """Return a recipe for a task with these attributes, and for a Llama that `change` has been applied to."""

    def make(change=None, **attributes):
        class Changed(LlamaForCausalLM):
            def __init__(self, config, setup):
                super().__init__(config, setup)
                if change:
                    change(self, setup)

        monkeypatch.setitem(registry.registered("model"), "Changed", Changed)
        monkeypatch.setitem(registry.registered("task"), "mine", type("Mine", (CausalLanguageModelling,), attributes))
        return small_recipe(tmp_path, random_samples([9]), {"model.arch.type": "Changed", "task.type": "mine"})

    return make


@pytest.mark.parametrize(
    "attributes, message",
    [
        ({"figures": ()}, "Mine must state `figures`"),
        ({"figures": (Figure("step", 1.0),)}, "'step' is the name of another metric"),
        ({"figures": (Figure("loss", 1.0), Figure("extra", 0.1))}, "'loss' is the name of another metric"),
        ({"figures": (Figure("a", 1.0), Figure("a", 0.0))}, "'a' is the name of another metric"),
        ({"columns": ("labels", "target_weight")}, "reads the column 'target_weight'.* Did you mean 'target_weights'"),
        ({"columns": ("target_weights",)}, "its `columns` must have 'labels'"),
        ({"scores_texts": True}, "`scores_texts` must be False"),
    ],
)
def test_a_mistake_in_a_task_is_refused(recipe_with, attributes, message):
    with pytest.raises(InputError, match=message):
        ready_job(recipe_with(**attributes))


class Twins(Layer):
    def __init__(self, setup):
        super().__init__()
        self.first, self.second = Linear(setup, "", 4, 4), Linear(setup, "", 4, 4)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda it, setup: setattr(it, "places", Embedding(setup, 4, 4)), "holds places.weight in no pipeline stage"),
        (lambda it, setup: it.layers.append(Embedding(setup, 4, 4)), "has 2 layers, but num_hidden_layers is 1"),
        (lambda it, setup: setattr(it.norm, "twins", Twins(setup)), "Twins has two weights that are called 'weight'"),
        (lambda it, _: setattr(it.norm, "state_figures", ("lm_los",)), "'lm_los' in a layer's state_figures"),
        (lambda it, _: setattr(it, "evaluation_report", dict), "`evaluation_report`, which would never be called"),
    ],
)
def test_a_mistake_in_a_model_is_refused(recipe_with, change, message):
    with pytest.raises(InputError, match=message):
        ready_job(recipe_with(change))


def test_a_model_may_rename_and_reweigh_the_language_model_loss(recipe_with):
    halved = (Figure("cross_entropy", 0.5),)
    assert ready_job(recipe_with(lambda it, _: setattr(it, "figures", halved))).meta_model.figures == halved


def test_a_key_that_json_cannot_hold_does_not_stop_a_save(recipe_with):
    def construct(self, power: int = 2, dtype=ms.float32):
        pass

    assert model_record(ready_job(recipe_with(__init__=construct)), None).task == {"type": "mine", "power": 2}


def test_a_loss_with_too_few_figures_does_not_compile(recipe_with):
    engine, _ = cpu_engine(recipe_with(figures=(Figure("first", 1.0), Figure("second", 1.0))))
    with pytest.raises(ValueError, match="one scalar for each of its `figures`"):
        engine.train(0)
