"""Bloom and the reward task against transformers with PyTorch, and from pairs to scores."""

import functools
import itertools
import json
import logging
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from helpers import (
    ROOT,
    VOCAB,
    cpu_engine,
    metrics,
    random_samples,
    ready_job,
    relative_error,
    small_recipe,
    torch_loss,
    torch_model,
    values,
    write_records,
)
from safetensors.numpy import save_file

from mindtrain.checkpoint.importing import ImportedWeights, open_file
from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError
from mindtrain.layers.setup import Precision
from mindtrain.parallel.slices import whole
from mindtrain.tasks import building

LENGTH, PAD = 16, 3
REWARD_MODELS = {"bloom": "BloomRewardModel", "llama": "LlamaRewardModel"}


def stored_pair(chosen, rejected, length=LENGTH):
    record = {}
    for side, ids in (("chosen", chosen), ("rejected", rejected)):
        record[f"{side}_input_ids"] = [*ids, *[PAD] * (length - len(ids))]
        record[f"{side}_attention_mask"] = [1] * len(ids) + [0] * (length - len(ids))
    return record


def random_pairs(lengths):
    """The answers share their first three tokens, and end with a real token whose id is the recipe's pad id."""
    rng = np.random.default_rng(0)
    rows = [
        [[7, 8, 9, 10 + side, *rng.integers(4, VOCAB, n - 5).tolist(), 2] for side, n in enumerate(two)]
        for two in lengths
    ]
    return [stored_pair(*two) for two in rows]


def torch_figures(model, pairs):
    """MindRLHF's loss over each pair's span, and each answer's reward at its own last token."""
    losses, margins = [], []
    for pair in pairs:
        ids, mask = (
            torch.tensor([pair[f"chosen_{name}"], pair[f"rejected_{name}"]]) for name in ("input_ids", "attention_mask")
        )
        rewards, ends = model.score(model.base_model(ids, attention_mask=mask).last_hidden_state)[..., 0], mask.sum(1)
        losses.append(-torch.nn.functional.logsigmoid(rewards[0] - rewards[1])[3 : ends.max()].mean())
        margins.append(rewards[0, ends[0] - 1] - rewards[1, ends[1] - 1])
    return torch.stack(losses).mean(), torch.stack(margins).detach()


def assert_gradients_match(engine, state, reference):
    save_file({name: weight.grad.numpy() for name, weight in reference.named_parameters()}, "grads.safetensors")
    expected = ImportedWeights(engine.model, open_file(Path("grads.safetensors")), Path())
    for name, gradient in values(state, "gradient/").items():
        theirs = expected.read(name, whole(gradient.shape))
        assert np.linalg.norm(gradient - theirs) < 1e-4 * max(np.linalg.norm(theirs), 1e-2), name


class Hidden(ms.nn.Cell):
    def __init__(self, model):
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, *columns):
        return self.model.decode(*columns[:5])[0]


@pytest.mark.parametrize("changes", [{"n_head": 4, "apply_residual_connection_post_layernorm": True}, {"n_head": 6}])
def test_bloom_has_the_hidden_states_and_gradients_of_transformers(tmp_path, changes):
    reference, samples = torch_model("bloom", tmp_path / "model", **changes), random_samples([9, 5, 6, 7])
    engine, state = cpu_engine(
        small_recipe(tmp_path, samples, {"runner_config.batch_size": 2}, [{"type": "PackingHandler"}])
    )
    hidden = Hidden(engine.model.backbone)(*engine.feeds["train_dataset"].passed(0)).asnumpy()
    alone = [reference.transformer(torch.tensor([sample["input_ids"]]))[0][0].detach() for sample in samples[:2]]
    np.testing.assert_allclose(hidden[:14], np.concatenate(alone), atol=1e-4)
    (loss := torch_loss(reference, samples)).backward()
    assert engine.train(0).asnumpy()[0] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_match(engine, state, reference)


def reward_recipe(folder, pairs, family="bloom", **overrides):
    named = {"model.arch.type": REWARD_MODELS[family]} if family in REWARD_MODELS else {"task.type": "mindrlhf_reward"}
    changes = named | {"train_dataset.pad_token_id": 2, "runner_config.batch_size": 2}
    return small_recipe(folder, pairs, changes | overrides)


def classifier(family, folder, scale=1.0, **changes):
    changes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop") * (family == "gpt2"), 0.0)
    model = torch_model(family, None, transformers.AutoModelForSequenceClassification, num_labels=1, **changes)
    model.score.weight.data *= scale
    model.save_pretrained(folder / "model")
    return model


@pytest.mark.parametrize("family", [*REWARD_MODELS, "gpt2"])
def test_the_pair_loss_its_figures_and_its_gradients_match_pytorch(tmp_path, family):
    """Three pairs in two micro-batches, so one of them is a filler."""
    reference, pairs = classifier(family, tmp_path), random_pairs([(6, 13), (16, 7), (9, 9)])
    short_batch = {"runner_config.gradient_accumulation_steps": 2, "train_dataset.drop_remainder": False}
    engine, state = cpu_engine(reward_recipe(tmp_path, pairs, family, **short_batch))
    loss, margins = torch_figures(reference, pairs)
    loss.backward()
    expected = [loss.item(), (margins > 0).float().mean(), margins.mean()]
    np.testing.assert_allclose(engine.train(0).asnumpy()[:3], expected, rtol=1e-4)
    assert_gradients_match(engine, state, reference)


def test_a_reward_model_with_experts_keeps_its_balance_loss(tmp_path):
    reference, pairs = classifier("qwen3_moe", tmp_path, router_aux_loss_coef=0.5), random_pairs([(6, 13), (16, 7)])
    engine, state = cpu_engine(reward_recipe(tmp_path, pairs, "qwen3_moe"))
    balance = 0
    for pair, side in itertools.product(pairs, ("chosen", "rejected")):
        ids = torch.tensor([pair[f"{side}_input_ids"][: sum(pair[f"{side}_attention_mask"])]])
        for logits in reference.model(ids, output_router_logits=True).router_logits:
            shares = torch.bincount(logits.topk(2).indices.flatten(), minlength=6) / (2 * len(logits))
            balance = balance + 6 * (logits.softmax(1).mean(0) * shares).sum() / 4
    for weight in reference.parameters():
        weight.grad = torch.zeros_like(weight)  # an expert may be chosen by no token
    loss = torch_figures(reference, pairs)[0]
    (loss + 0.5 * balance).backward()
    reported = dict(zip([figure.name for figure in engine.model.figures], engine.train(0).asnumpy()))
    assert [reported["pair_loss"], reported["load_balancing_loss"]] == pytest.approx(
        [loss.item(), balance.item()], 1e-4
    )
    assert_gradients_match(engine, state, reference)


def test_a_margin_below_minus_100_has_a_finite_loss_and_gradient(tmp_path):
    reference, pairs = classifier("bloom", tmp_path, scale=1000), random_pairs([(6, 13), (16, 7)])
    pairs.append(
        {
            key.replace("chosen", "x").replace("rejected", "chosen").replace("x", "rejected"): ids
            for key, ids in pairs[0].items()
        }
    )
    engine, _ = cpu_engine(reward_recipe(tmp_path, pairs, **{"runner_config.batch_size": 3}))
    (loss, margins), report = torch_figures(reference, pairs), engine.train(0).asnumpy()
    assert margins.min() < -100
    assert report[0] == pytest.approx(loss.item(), rel=1e-4) and np.isfinite(report).all()


def test_pairs_identical_after_truncation_are_dropped_and_ends_come_from_masks(tmp_path, caplog):
    classifier("bloom", tmp_path)
    late = stored_pair([5] * 18 + [6], [5] * 18 + [7], 20)
    prefix = stored_pair([5, 6], [5, 6, PAD, 7], 20) | {"loss_mask": [0, 0] + [1] * 18, "end_ind": 20}
    pairs, keys = [late, prefix, stored_pair([4, 2, 5], [4, 6], 20)], {"train_dataset.max_dropped_share": 0.5}
    with caplog.at_level(logging.WARNING):
        dataset = ready_job(reward_recipe(tmp_path, pairs, **keys)).datasets["train_dataset"]
    assert "dropped 1 of 3 records" in caplog.text
    batch = dataset.batch([0, 1], np.arange(2))
    assert batch.lengths.ravel().tolist() == [2, 4, 3, 2]
    assert batch.token_weights[::2, :5].tolist() == [[0, 0, 0.25, 0.25, 0], [0, 0.25, 0.25, 0, 0]]
    with pytest.raises(InputError, match="1 of its 1 records .* answers do not differ within seq_length 16"):
        ready_job(reward_recipe(tmp_path, [late]))


def test_a_loss_scale_of_2_to_the_32_settles_in_float16_and_skipped_steps_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "Precision", functools.partial(Precision, compute=ms.float16, softmax=ms.float16))
    classifier("bloom", tmp_path)
    scale = {"type": "DynamicLossScaleUpdateCell", "loss_scale_value": 2**32}
    engine, state = cpu_engine(
        reward_recipe(
            tmp_path,
            random_pairs([(6, 13), (16, 7)] * 24),
            **{"runner_wrapper": {"type": "MFTrainOneStepCell", "scale_sense": scale}},
        )
    )
    skipped, scales = [], []
    for step in range(24):
        before, (*_, norm, _, used_scale) = values(state), engine.train(step).asnumpy()
        skipped.append(not np.isfinite(norm))
        scales.append(used_scale)
        assert all((before[name] == now).all() for name, now in values(state).items()) == skipped[-1]
    assert all(skipped[:10]) and not any(skipped[-3:])
    assert scales == [2.0 ** (32 - sum(skipped[:step])) for step in range(24)]


def test_upstream_names_load_and_only_training_may_start_a_head_at_random(tmp_path):
    weights = {name: weight.detach().numpy() for name, weight in classifier("bloom", tmp_path).named_parameters()}
    upstream = {"embedding.word_embedding.embedding_table": weights["transformer.word_embeddings.weight"]}
    norms = {"embedding.norm": "word_embeddings_layernorm", "ln_f": "ln_f"}
    for layer in range(2):
        ours, theirs = f"blocks.{layer}.", f"transformer.h.{layer}."
        norms |= {
            f"{ours}layernorm1": f"h.{layer}.input_layernorm",
            f"{ours}layernorm2": f"h.{layer}.post_attention_layernorm",
        }
        for kind in ("weight", "bias"):
            fused = weights[f"{theirs}self_attention.query_key_value.{kind}"]
            for index in range(3):
                upstream[f"{ours}attention.dense{index + 1}.{kind}"] = fused.reshape(6, 3, -1)[:, index].reshape(
                    -1, *fused.shape[1:]
                )
            for name, module in (
                ("attention.projection", "self_attention.dense"),
                ("output.mapping", "mlp.dense_h_to_4h"),
                ("output.projection", "mlp.dense_4h_to_h"),
            ):
                upstream[f"{ours}{name}.{kind}"] = weights[f"{theirs}{module}.{kind}"].T
    for name, module in norms.items():
        upstream |= {
            f"{name}.gamma": weights[f"transformer.{module}.weight"],
            f"{name}.beta": weights[f"transformer.{module}.bias"],
        }

    def load(tensors, **overrides):
        ms.save_checkpoint([{"name": name, "data": ms.Tensor(data.copy())} for name, data in tensors.items()], "m.ckpt")
        return ready_job(
            reward_recipe(tmp_path, random_pairs([(6, 7)] * 2), **{"load_checkpoint": "m.ckpt"} | overrides)
        )

    published = load({}, load_checkpoint="")
    saved = load(
        {f"transformer.{name}": data for name, data in upstream.items()} | {"vhead.weight": weights["score.weight"]}
    )
    for name, spec in published.weights.specs.items():
        assert (saved.weights.read(name, whole(spec.shape)) == published.weights.read(name, whole(spec.shape))).all(), (
            name
        )
    assert load(upstream).weights.description == "m.ckpt, with head.score random, from seed 0"
    with pytest.raises(InputError, match="lacks head.score, which only training can start at random"):
        load(upstream, run_mode="predict")


def test_from_pairs_to_scores_that_transformers_agrees_with(capsys):
    folder = Path(load_recipe("bloom/tiny").train_dataset.data_loader.options["dataset_dir"]).parent
    assert (
        main(
            [
                "prepare",
                "pairs",
                str(folder / "train.jsonl"),
                "--output",
                "pairs",
                "--tokenizer",
                "ByteTokenizer",
                "--seq_length",
                "136",
            ]
        )
        == 0
    )
    twin = ["run", "--config", "bloom/tiny", "--device_target", "CPU", "--output_dir", "out"]
    assert main([*twin, "--train_dataset_dir", "pairs", "--auto_tune", "True", "--filepath_prefix", "tuned"]) == 0
    last = metrics("out")[-1]
    assert last["eval_accuracy"] > 0.9 and last["eval_targets"] == 42
    assert (
        main([*twin, "--run_mode", "predict", "--load_checkpoint", "out", "--predict_data", str(folder / "eval.jsonl")])
        == 0
    )
    scored = [json.loads(line) for line in Path("out/predictions.jsonl").read_text().splitlines()]
    margins = -np.diff(np.reshape([line["score"] for line in scored], (42, 2)))
    assert last["eval_margin"] == pytest.approx(margins.mean(), rel=1e-4)
    assert last["eval_accuracy"] == pytest.approx((margins > 0).mean())

    assert main(["export", "out", "exported", "--dtype", "float32"]) == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    texts = [
        f"根据以下问题，写一个合适的回答。\n\n### 问题：\n{line['prompt']}\n\n### 回答：\n{line['response']}"
        for line in scored[:4]
    ]
    theirs = [model(torch.tensor([tokenizer(text)["input_ids"]])).logits.item() for text in texts]
    assert relative_error([line["score"] for line in scored[:4]], theirs) < 1e-4
    assert list(Path("tuned").glob("autotune*.json"))


def test_prepared_pairs_have_upstreams_columns(capsys):
    records = [
        {"prompt": " 好 ", "pos_resp": "ab", "neg_resp": "axyz\n"},
        {"prompt": "p", "chosen": "a", "rejected": "a"},
    ]
    words = [
        "prepare",
        "pairs",
        write_records("p.jsonl", records),
        "--tokenizer",
        "ByteTokenizer",
        "--seq_length",
        "100",
    ]
    assert main([*words, "--output", "pairs"]) == 2
    assert "raise --max_dropped_share" in capsys.readouterr().err and not Path("pairs").exists()
    assert main([*words, "--output", "pairs", "--max_dropped_share", "0.5"]) == 0
    assert "dropped 1 of 2 records" in "".join(capsys.readouterr()).lower()
    (row,) = ms.dataset.MindDataset("pairs/pairs-00000.mindrecord", num_parallel_workers=1).create_dict_iterator(
        1, True
    )
    shared = ByteTokenizer().load()("根据以下问题，写一个合适的回答。\n\n### 问题：\n好\n\n### 回答：\na")["input_ids"]
    start = len(shared)
    assert row["chosen_input_ids"].tolist() == [*shared, shared[-1] + 1, *[2] * (99 - start)]
    assert [row[f"{side}_attention_mask"].sum() for side in ("chosen", "rejected")] == [start + 1, start + 3]
    assert np.flatnonzero(row["loss_mask"]).tolist() == [start, start + 1, start + 2] and row["end_ind"] == start + 3
    write_records("p.jsonl", [records[0], {"prompt": "p", "chosen": "a"}])
    assert main([*words, "--output", "other"]) == 2
    assert "p.jsonl, line 2" in capsys.readouterr().err and not Path("other").exists()


def test_pairs_stored_in_format_1_still_open_and_a_newer_format_is_refused():
    """tests/stored/pairs_v1 is as that format's release wrote it. Never write it again."""
    shutil.copytree(ROOT / "tests" / "stored" / "pairs_v1", "pairs")
    overrides = {
        "train_dataset.data_loader.dataset_dir": "pairs",
        "train_dataset.drop_remainder": False,
        "do_eval": False,
    }
    dataset = ready_job("bloom/tiny", overrides).datasets["train_dataset"]
    pair, tokenizer = dataset.pair(0), ByteTokenizer().load()
    answers = [tokenizer.decode(ids[:length]).rpartition("\n")[2] for ids, length in zip(pair.input_ids, pair.lengths)]
    assert (len(dataset), answers, pair.compared.sum()) == (1, ["yes", "never"], 5)
    Path("pairs/pairs.json").write_text(json.dumps({"format": "mindtrain-pairs", "version": 2}))
    with pytest.raises(InputError, match="pairs format 2, and this release reads 1"):
        ready_job("bloom/tiny", overrides)


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            {"model.arch.type": "BloomForCausalLM"},
            "task.type: causal_lm cannot learn from a RewardModelDataset. .* reward",
        ),
        ({"task.type": "causal_lm"}, "task.type: it is causal_lm, but BloomRewardModel is for reward"),
        ({"model.arch.type": "BloomForCausalLM", "task.type": "rewards"}, "task.type: .* Did you mean 'reward'"),
        ({"task": {"type": "reward", "beta": 1}}, "task.beta: unknown key"),
    ],
)
def test_a_task_that_does_not_suit_the_data_or_the_model_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        ready_job("bloom/tiny", changes)
