"""PanGu-alpha against a PyTorch version written from its formulas."""

import json
import math
from argparse import Namespace
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT, VOCAB, cpu_engine, metrics, ready_job, small_recipe, torch_model, values
from torch.nn import functional

from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.models import PANGUALPHAConfig, set_parse
from mindtrain.parallel.slices import whole
from mindtrain.runner import run
from mindtrain.training.job import prepare_job

SIZE, HEADS, LAYERS, LENGTH, EOD = 24, 3, 3, 12, 9
SWITCHES = {
    "plain": {},
    "no_top_query": {"use_top_query_attention": False, "eod_reset": False, "expand_ratio": 2},
    "norm_last": {"final_norm": "after_top_query", "hidden_act": "fast_gelu"},
    "residual_and_mask": {"post_layernorm_residual": True, "mask_layerWithHead_config": {0: [1], 2: [0, 2]}},
}


def upstream_weights(settings):
    """Random weights, named and laid out as in ModelZoo's checkpoints."""
    width, has_top = settings.get("expand_ratio", 4) * SIZE, settings.get("use_top_query_attention", True)
    shapes = {"word_embedding.embedding_table": (VOCAB, SIZE), "layernorm.gamma": (SIZE,), "layernorm.beta": (SIZE,)}
    shapes |= {f"{table}_embedding.embedding_table": (LENGTH, SIZE) for table in ["position"] + ["top_query"] * has_top}
    linears = {f"attention.{name}": (SIZE, SIZE) for name in ("dense1", "dense2", "dense3", "projection")}
    blocks = [f"blocks.{layer}" for layer in range(LAYERS - has_top)] + ["top_query_layer"] * has_top
    for block in blocks:
        shapes |= {f"{block}.layernorm{number}.{kind}": (SIZE,) for number in (1, 2) for kind in ("gamma", "beta")}
        for name, shape in (linears | {"output.mapping": (SIZE, width), "output.projection": (width, SIZE)}).items():
            shapes |= {f"{block}.{name}.weight": shape, f"{block}.{name}.bias": shape[1:]}
    torch.manual_seed(0)
    return blocks, {
        name: (0.2 * torch.randn(shape) + ("gamma" in name)).requires_grad_() for name, shape in shapes.items()
    }


def torch_loss(blocks, w, settings, row):
    def norm(x, name):
        return functional.layer_norm(x, (SIZE,), w[f"{name}.gamma"], w[f"{name}.beta"], 1e-5)

    def linear(x, name):
        return x @ (w[f"{name}.weight"].T if "dense" in name else w[f"{name}.weight"]) + w[f"{name}.bias"]

    ids, positions = torch.tensor(row[:-1]), torch.arange(LENGTH)
    visible = torch.ones(LENGTH, LENGTH).tril()
    for place in (ids == EOD).nonzero().flatten() if settings.get("eod_reset", True) else ():
        visible[place + 1 :, : place + 1] = 0
        positions[place + 1 :] = torch.arange(LENGTH - place - 1)
    x = w["word_embedding.embedding_table"][ids] + w["position_embedding.embedding_table"][positions]
    norms_early = "top_query_layer" in blocks and "final_norm" not in settings
    for layer, block in enumerate(blocks):
        is_top = block == "top_query_layer"
        x = norm(x, "layernorm") if is_top and norms_early else x
        y = norm(x, f"{block}.layernorm1")
        sources = (w["top_query_embedding.embedding_table"][positions] if is_top else y, y, y)
        q, k, v = (
            linear(source, f"{block}.attention.dense{n}").view(LENGTH, HEADS, -1).transpose(0, 1)
            for n, source in enumerate(sources, 1)
        )
        heads = (q @ k.transpose(1, 2) / math.sqrt(SIZE // HEADS) - 10000 * (1 - visible)).softmax(-1) @ v
        masked = settings.get("mask_layerWithHead_config", {}).get(layer, [])
        joined = torch.cat([head * (number not in masked) for number, head in enumerate(heads)], 1)
        x = (y if settings.get("post_layernorm_residual") else x) + linear(joined, f"{block}.attention.projection")
        z = norm(x, f"{block}.layernorm2")
        wide = linear(z, f"{block}.output.mapping")
        active = (
            wide * torch.sigmoid(1.702 * wide)
            if "hidden_act" in settings
            else functional.gelu(wide, approximate="tanh")
        )
        x = (z if settings.get("post_layernorm_residual") else x) + linear(active, f"{block}.output.projection")
    logits = (x if norms_early else norm(x, "layernorm")) @ w["word_embedding.embedding_table"].T
    return functional.cross_entropy(logits, torch.tensor(row[1:]))


def save_ckpt(tensors, path):
    ms.save_checkpoint(
        [{"name": f"backbone.{name}", "data": ms.Tensor(t.detach().numpy())} for name, t in tensors.items()], path
    )
    return path


ROW = [30, 41, EOD, 52, 63, 74, 85, EOD, 96, 107, 118, 129, 140]


def pangu_recipe(folder, settings, **overrides):
    sizes = {
        "vocab_size": VOCAB,
        "embedding_size": SIZE,
        "num_heads": HEADS,
        "num_layers": LAYERS,
        "seq_length": LENGTH,
    }
    config = {"type": "PANGUALPHAConfig", "dropout_rate": 0.0, **sizes, **settings}
    return small_recipe(
        folder, [{"input_ids": ROW}], {"model.model_config": config, "train_dataset.eod_id": EOD} | overrides
    )


@pytest.mark.parametrize("switches", SWITCHES)
def test_loss_and_gradients_match_the_formulas(tmp_path, switches):
    settings = SWITCHES[switches]
    blocks, weights = upstream_weights(settings)
    engine, state = cpu_engine(pangu_recipe(tmp_path, settings, load_checkpoint=save_ckpt(weights, "w.ckpt")))
    (loss := torch_loss(blocks, weights, settings, ROW)).backward()
    assert engine.train(0).asnumpy()[0] == pytest.approx(loss.item(), rel=1e-5)
    grads = save_ckpt({name: weight.grad for name, weight in weights.items()}, "g.ckpt")
    expected = ready_job(pangu_recipe(tmp_path, settings, load_checkpoint=grads)).weights
    for name, gradient in values(state, "gradient/").items():
        np.testing.assert_allclose(gradient, expected.read(name, whole(gradient.shape)), 1e-3, 1e-5, err_msg=name)


def test_load_ckpt_path_starts_the_three_tables_and_never_unpickles(tmp_path):
    tables = {"word": (VOCAB, SIZE), "position": (LENGTH, SIZE), "top_query": (LENGTH, SIZE)}
    for number, (name, shape) in enumerate(tables.items(), 1):
        np.save(f"{name}_embedding.npy", np.full(shape, number, np.float16))
    recipe = pangu_recipe(tmp_path, {"load_ckpt_path": str(tmp_path)})
    weights = ready_job(recipe).weights
    names = ("embedding.weight", "position_embedding.weight", "query_embedding.weight")
    assert [weights.read(name, ((0, 1), (0, 1))).item() for name in names] == [1, 2, 3]
    np.save("word_embedding.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match="word_embedding.npy is not a whole NumPy array"):
        ready_job(recipe)
    Path("word_embedding.npy").unlink()
    with pytest.raises(InputError, match="load_ckpt_path: there is no file .*word_embedding.npy"):
        ready_job(recipe)


def test_the_config_works_from_python_and_sets_the_layout():
    config = PANGUALPHAConfig(
        2, 4, batch_size=3, embedding_size=96, compute_dtype=ms.bfloat16, stage_num=2, micro_size=5, word_emb_dp=False
    )
    assert (config.embedding_size, config.num_layers, config.compute_dtype) == (96, 12, "bfloat16")
    assert "  model_parallel_num: 4\n  batch_size: 3\n" in str(config)
    unsplit = {"parallel_config": {}, "runner_config": {}, "model.model_config": config}
    job = prepare_job(load_recipe("pangu_alpha/tiny", unsplit), None, reads_inputs=False)
    assert (job.layout.dp, job.layout.mp, job.layout.pp, job.layout.global_batch) == (2, 4, 2, 30)
    assert job.choice.config.hidden_size == 96 and not job.recipe.parallel_config.vocab_emb_dp
    with pytest.raises(InputError, match="model_parallel_num: it is 4, but parallel_config.model_parallel is 2"):
        load_recipe("pangu_alpha/tiny", {"model.model_config.model_parallel_num": 4})
    with pytest.raises(InputError, match=r"names heads \[4\] of layer 0"):
        ready_job("pangu_alpha/tiny", {"model.model_config.mask_layerWithHead_config": {0: [4]}})


@pytest.mark.parametrize(
    "mode, run_type, sharded, expected",
    [
        (
            "200B",
            "train",
            1,
            dict(
                embedding_size=16384,
                op_level_model_parallel_num=8,
                stage_num=16,
                micro_size=32,
                start_lr=6e-5,
                word_emb_dp=0,
            ),
        ),
        ("200B", "predict", 0, dict(op_level_model_parallel_num=16, stage_num=4, micro_size=1, per_batch_size=1)),
        (
            "13B",
            "train",
            0,
            dict(num_layers=40, op_level_model_parallel_num=8, optimizer_shard=1, full_batch=0, per_batch_size=8),
        ),
        ("368M", "train", 0, dict(embedding_size=1280, num_heads=32, start_lr=1e-4, end_lr=1e-6)),
    ],
)
def test_set_parse_gives_the_published_presets(mode, run_type, sharded, expected):
    args = Namespace(mode=mode, run_type=run_type, per_batch_size=0, optimizer_shard=sharded)
    set_parse(args)
    assert expected.items() <= vars(args).items()
    assert set_parse(Namespace(mode=mode, run_type=run_type, per_batch_size=3, optimizer_shard=1)).per_batch_size == 3
    assert vars(set_parse(Namespace(mode="7B"))) == {"mode": "7B"}


def test_the_368m_preset_has_368_million_parameters(capsys):
    main(["check", "--json", "--config", "pangu_alpha/pretrain_368m"])
    assert (
        json.loads(capsys.readouterr().out)["parameters"]
        == (40000 + 2 * 1024 + 2) * 1280 + 16 * (12 * 1280 + 13) * 1280
    )


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    output = tmp_path_factory.mktemp("pangu")
    assert (
        main(
            [
                "run",
                "--config",
                "pangu_alpha/tiny",
                "--device_target",
                "CPU",
                "--epochs",
                "20",
                "--output_dir",
                str(output),
            ]
        )
        == 0
    )
    return output


def answers(*words):
    twin = [
        "run",
        "--config",
        "pangu_alpha/tiny",
        "--device_target",
        "CPU",
        "--run_mode",
        "predict",
        "--output_dir",
        ".",
    ]
    assert main([*twin, *map(str, words), "--predict_data", "熊猫喜欢", "Today is Monday, so"]) == 0
    return [json.loads(line)["answer"] for line in Path("predictions.jsonl").read_text().splitlines()]


def test_a_twin_pretrained_on_raw_text_continues_chinese_and_english_also_after_export(pretrained):
    assert metrics(pretrained)[-1]["loss"] < 1
    chinese, english = answers("--load_checkpoint", pretrained)
    assert chinese.startswith("吃") and english.startswith(" tomorrow is ")
    assert main(["export", str(pretrained), "exported"]) == 0
    assert answers("--pretrained_model_dir", "exported") == [chinese, english]


def test_the_head_ablation_study_measures_what_masking_a_head_does(pretrained):
    corpus = {"type": "TextCorpusDataLoader", "data_files": str(ROOT / "configs/data/corpus.txt"), "num_samples": 16}
    words = [
        "--device_target",
        "CPU",
        "--load_checkpoint",
        str(pretrained),
        "--eval_dataset.data_loader",
        json.dumps(corpus),
    ]
    study = ["run", "--config", str(ROOT / "research/head_ablation/study.yaml"), *words, "--trainer.layers", "[0]"]
    assert main([*study, "--output_dir", "study"]) == 0
    found = json.loads(Path("study/head_ablation.json").read_text())
    masked = ["--run_mode", "eval", "--model.model_config.mask_layerWithHead_config", "{0: [2]}", "--output_dir", "one"]
    assert main(["run", "--config", "pangu_alpha/tiny", *words, *masked]) == 0
    alone = json.loads(Path("one/eval.json").read_text())["eval_loss"]
    assert found["loss"] + found["change"]["0"][2] == pytest.approx(alone) and found["change"]["0"][2] > 0
    assert Path("study/head_ablation.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_top_query_layer_it_exports_as_gpt2_with_masked_heads_folded_in(tmp_path):
    reference = torch_model("gpt2", tmp_path / "model")
    overrides = {
        "lr_schedule.learning_rate": 0,
        "callbacks": [{"type": "CheckpointMonitor"}],
        "model.model_config.mask_layerWithHead_config": {1: [3]},
    }
    run(small_recipe(tmp_path, [{"input_ids": ROW}], overrides))
    assert main(["export", "output", "exported"]) == 0
    ids, heard = torch.tensor([ROW]), torch.tensor([[1.0] * 4, [1.0, 1.0, 1.0, 0.0]])
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    torch.testing.assert_close(exported(ids).logits, reference(ids, head_mask=heard).logits, atol=1e-5, rtol=1e-4)
