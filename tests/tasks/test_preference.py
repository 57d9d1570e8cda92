"""DPO, ORPO, SimPO and the Bradley-Terry reward, against transformers with the papers' formulas in PyTorch."""

import math
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from helpers import VOCAB, cpu_engine, small_recipe, torch_model, values
from safetensors.numpy import save_file
from torch.nn.functional import logsigmoid

from mindtrain.checkpoint.importing import ImportedWeights, open_file
from mindtrain.parallel.host_group import HostGroup
from mindtrain.parallel.slices import whole
from mindtrain.tasks.pairs import sequence_sums
from mindtrain.tasks.preference import DirectPreference, OddsRatioPreference, SimplePreference
from mindtrain.tasks.reference import needs_reference
from mindtrain.training.reference_pass import ReferencePass

STEPS, RATE, PROMPT = 4, 0.003, 3
PACKED = [{"type": "PackingHandler"}]
SHORT_LAST_STEP = {
    "model.model_config.seq_length": 32,
    "runner_config": {"batch_size": 1, "gradient_accumulation_steps": 2},
    "train_dataset.drop_remainder": False,
    "lr_schedule.learning_rate": RATE,
    "optimizer": {"type": "AdamW", "weight_decay": 0.0, "eps": 1e-4},
}


def random_pairs(count):
    rng = np.random.default_rng(0)
    return [
        {
            "prompt_input_ids": rng.integers(3, VOCAB, PROMPT).tolist(),
            **{
                f"{side}_input_ids": rng.integers(3, VOCAB, rng.integers(1, 7)).tolist()
                for side in ("chosen", "rejected")
            },
        }
        for _ in range(count)
    ]


def sequences(pair):
    return [torch.tensor([pair["prompt_input_ids"] + pair[f"{side}_input_ids"]]) for side in ("chosen", "rejected")]


def log_probs(model, pairs):
    """Return each answer's summed log-probability and its length, as [pairs, 2]. Each sequence is run alone."""
    texts = [ids for pair in pairs for ids in sequences(pair)]
    each = [model(ids).logits[0, PROMPT - 1 : -1].log_softmax(1).gather(1, ids[0, PROMPT:, None]) for ids in texts]
    return torch.stack([one.sum() for one in each]).view(-1, 2), torch.tensor([len(one) for one in each]).view(-1, 2)


def gap(both):
    return both[:, 0] - both[:, 1]


def paper_loss(task, policy, reference, lengths):
    """Return each pair's loss and rewards. The equations' numbers are those of the papers."""
    beta, noise, means = task["beta"], task.get("label_smoothing", 0), policy / lengths
    nll = -means[:, 0]
    if task["type"] == "orpo":  # Hong et al., equations 3 to 7.
        odds = means.double().exp() / (1 - means.double().exp())
        return nll - beta * logsigmoid(torch.log(odds[:, 0] / odds[:, 1])), beta * means
    if task["type"] == "simpo":  # Meng et al., equation 6.
        logits, rewards = beta * gap(means) - task["gamma"], beta * means
    else:  # Rafailov et al., equation 7.
        logits, rewards = beta * gap(policy - reference), beta * (policy - reference)
    losses = -(1 - noise) * logsigmoid(logits) - noise * logsigmoid(-logits)
    if task.get("loss_type") == "hinge":
        losses = torch.relu(1 - logits)
    if task.get("loss_type") == "ipo":  # Azar et al., equation 17, on means over tokens.
        losses, rewards = (gap((policy - reference) / lengths) - 1 / (2 * beta)) ** 2, rewards / lengths
    return losses + task.get("sft_weight", 0) * nll, rewards


def train_both(engine, state, model, pairs, figures_of):
    """Take each step here and in PyTorch, and compare the figures and every gradient."""
    dataset, sampler = engine.job.datasets["train_dataset"], engine.job.samplers["train_dataset"]
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-4, weight_decay=0)
    assert engine.job.total_steps == STEPS and len(sampler.indices(STEPS - 1)) == 1
    losses = []
    for step in range(STEPS):
        expected = figures_of([pair for row in sampler.indices(step) for pair in pairs[dataset.pairs_of(row)]])
        optimizer.zero_grad()
        expected["loss"].backward()
        figures = engine.model.figures
        actual = dict(zip([figure.name for figure in figures], engine.train(step).asnumpy()))
        actual["loss"] = sum(figure.weight * actual[figure.name] for figure in figures)
        for name, value in expected.items():
            assert actual[name] == pytest.approx(value.item(), rel=2e-4, abs=2e-5), (step, name)
        save_file({name: weight.grad.numpy() for name, weight in model.named_parameters()}, "grads.safetensors")
        imported = ImportedWeights(engine.model, open_file(Path("grads.safetensors")), Path())
        for name, gradient in values(state, "gradient/").items():
            theirs = imported.read(name, whole(gradient.shape))
            assert np.linalg.norm(gradient - theirs) < 2e-4 * max(np.linalg.norm(theirs), 1e-2), (step, name)
        optimizer.step()
        losses.append(actual["loss"])
    return losses


@pytest.mark.parametrize(
    "task, family, handlers",
    [
        ({"type": "dpo", "beta": 0.1}, "llama", PACKED),
        ({"type": "dpo", "beta": 0.5, "label_smoothing": 0.2, "sft_weight": 0.3}, "bloom", PACKED),
        ({"type": "dpo", "beta": 0.2, "loss_type": "ipo"}, "qwen3", []),
        ({"type": "dpo", "beta": 3.0, "loss_type": "hinge"}, "qwen3", PACKED),
        ({"type": "orpo", "beta": 0.25}, "qwen3", PACKED),
        ({"type": "simpo", "beta": 2.0, "gamma": 0.8}, "qwen3", []),
    ],
    ids=["sigmoid", "smoothed", "ipo", "hinge", "orpo", "simpo"],
)
def test_each_loss_and_its_gradients_match_the_paper_over_four_steps(task, family, handlers):
    """Bloom's recipe has dropout, which the task must turn off."""
    depth = {"n_layer": 1, "hidden_dropout": 0.1} if family == "bloom" else {"num_hidden_layers": 1}
    model, frozen = torch_model(family, "model", **depth), torch_model(family, **depth).requires_grad_(False)
    pairs = random_pairs(13 if handlers else 7)
    engine, state = cpu_engine(small_recipe(".", pairs, SHORT_LAST_STEP | {"task": task}, handlers))
    dataset = engine.job.datasets["train_dataset"]
    if needs_reference(engine.job.task):
        dataset.reference = ReferencePass(engine).run(dataset, HostGroup(0, 1))
        np.testing.assert_allclose(dataset.reference, log_probs(frozen, pairs)[0], rtol=1e-5)

    def figures_of(some):
        (policy, lengths), reference = log_probs(model, some), log_probs(frozen, some)[0]
        losses, rewards = paper_loss(task, policy, reference, lengths)
        return {
            "loss": losses.mean(),
            "sft_loss": (-policy / lengths)[:, 0].mean(),
            **dict(zip(("chosen_reward", "rejected_reward"), rewards.mean(0))),
            **dict(zip(("chosen_log_prob", "rejected_log_prob"), policy.mean(0))),
            "margin": gap(rewards).mean(),
            "accuracy": (gap(rewards) > 0).float().mean(),
            "likelihood_accuracy": (gap(policy) > 0).float().mean(),
        }

    losses = train_both(engine, state, model, pairs, figures_of)
    if task == {"type": "dpo", "beta": 0.1}:
        assert losses[0] == pytest.approx(math.log(2), abs=1e-6)


def test_the_reward_loss_and_its_gradients_are_bradley_terrys_on_the_last_token():
    classifier = transformers.AutoModelForSequenceClassification
    model, pairs = torch_model("qwen3", "model", classifier, num_labels=1, num_hidden_layers=1), random_pairs(13)
    task = {"type": "reward", "center_rewards_coefficient": 0.05}
    engine, state = cpu_engine(small_recipe(".", pairs, SHORT_LAST_STEP | {"task": task}, PACKED))

    def figures_of(some):
        scores = torch.cat([model(ids).logits for pair in some for ids in sequences(pair)]).view(-1, 2)
        return {
            "loss": (-logsigmoid(gap(scores)) + 0.05 * scores.sum(1) ** 2).mean(),
            "accuracy": (gap(scores) > 0).float().mean(),
            "margin": gap(scores).mean(),
            **dict(zip(("chosen_reward", "rejected_reward"), scores.mean(0))),
        }

    train_both(engine, state, model, pairs, figures_of)


@pytest.mark.parametrize(
    "task, keys",
    [
        (DirectPreference, {"type": "dpo", "beta": 0.5}),
        (DirectPreference, {"type": "dpo", "beta": 0.5, "loss_type": "hinge"}),
        (SimplePreference, {"type": "simpo", "beta": 2.0, "gamma": 0.5, "label_smoothing": 0.1}),
        (OddsRatioPreference, {"type": "orpo", "beta": 1.0}),
    ],
)
def test_answers_that_are_nearly_certain_or_very_unlikely_keep_their_loss_and_gradient(task, keys):
    policy = torch.tensor([[-1e-5, -2e-3], [-200, -0.02], [-0.009, -200], [-3, -1e-4]], requires_grad=True)
    reference, lengths = torch.full((4, 2), -1.0), torch.ones(4, 2)
    expected = paper_loss(keys, policy, reference, lengths)[0] + (keys["type"] == "orpo") * policy[:, 0]
    expected.sum().backward()
    built = task(**{name: value for name, value in keys.items() if name != "type"})
    batch = {"reference_log_probs": ms.Tensor(reference.numpy()), "answer_lengths": ms.Tensor(lengths.numpy())}

    def losses(log_probs):
        return built.pair_losses(log_probs, batch)

    actual, gradient = ms.value_and_grad(losses)(ms.Tensor(policy.detach().numpy()))
    np.testing.assert_allclose(actual.asnumpy().ravel(), expected.detach(), rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(gradient.asnumpy(), policy.grad, rtol=1e-3, atol=1e-6)


def test_a_sequences_sum_does_not_depend_on_the_sequences_before_it():
    per_token = ms.Tensor(np.float32([[-1e7, -1e7, -0.25, -0.125, 5.0]]))
    sums = sequence_sums(per_token, ms.Tensor(np.int32([[0, 0, 1, 1, -1]])), 4)
    assert sums.asnumpy().tolist() == [[-2e7, -0.375, 0, 0]]
