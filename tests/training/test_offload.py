"""The host keeps the optimiser's state or the activations: keys, estimates, the compiled step and the results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import command, metrics, on_virtual_cards, stored_tensors
from layouts import as_flags, settings_of

from mindtrain import registry
from mindtrain.cli import main
from mindtrain.config.notes import notes_on
from mindtrain.config.offload import memory_optimize_level
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.kernels.stash import offloads_within
from mindtrain.planning import offload
from mindtrain.planning.fit import refuse_what_cannot_fit
from mindtrain.planning.memory import estimate_memory
from mindtrain.training.job import prepare_job
from mindtrain.training.optimizers import AdamW

STATE, SWAP = {"optimizer.swap": True}, {"swap_config.swap": True}
BOTH = STATE | SWAP | {"swap_config.layer_swap.layers": True}
LAYERS, HIDDEN, WIDTH, VOCAB, TOKENS = 3, 4096, 11008, 32000, 4096
LLAMA = {
    "pretrained_model_dir": "",
    "output_dir": "out",
    "use_parallel": False,
    "model.model_config.num_hidden_layers": LAYERS,
    "runner_config.batch_size": 1,
    "runner_config.gradient_accumulation_steps": 1,
    "recompute_config.recompute": False,
    "recompute_config.select_recompute": False,
}
# A matrix has a float32 original and two moments. The embedding is float32 itself, and the norms are negligible.
STATE_MIB = (12 * (LAYERS * HIDDEN * (4 * HIDDEN + 3 * WIDTH) + VOCAB * HIDDEN) + 8 * VOCAB * HIDDEN) / 2**20
# In 16 bits: the inputs of two norms and of three projections, q, k and v, and SwiGLU's input and result.
ACTIVATIONS_MIB = LAYERS * TOKENS * 2 * (8 * HIDDEN + 3 * WIDTH) / 2**20


def job_of(keys, chip="Ascend910B1", devices=1):
    job = prepare_job(load_recipe("llama/finetune_llama2_7b", LLAMA | keys), devices, chip, reads_inputs=False)
    job.problems.raise_any()
    return job


def offloaded_parts(keys):
    layers = job_of(keys).meta_model.sections()[1]
    return [[name for name, part in layer.name_cells().items() if offloads_within(part)] for layer in layers]


def test_swap_config_chooses_layers_and_parts_by_mindformers_names():
    whole = ["attention_norm", "attention", "mlp_norm", "mlp"]
    assert offloaded_parts(SWAP) == [["attention"]] * 3
    chosen = {
        "layer_swap": [{"backward_prefetch": 20, "layers": [0]}],
        "op_swap": [{"op_name": ["feed_forward", ".*_norm"], "backward_prefetch": 5, "layers": [2]}],
    }
    assert offloaded_parts({"swap_config": chosen}) == [[], [], []]
    assert offloaded_parts({"swap_config": chosen | {"swap": True}}) == [whole, [], [whole[0], *whole[2:]]]
    assert offloaded_parts(BOTH | {"recompute_config.recompute": [2]}) == [[], [], whole]


@pytest.mark.parametrize(
    "keys, complaint",
    [
        (SWAP | {"swap_config.layer_swap.layers": [1, 3]}, r"swap_config.layer_swap.0.layers: there is no layer 3"),
        (SWAP | {"swap_config.op_swap.op_name": "wq"}, r"op_swap.0.op_name.*one of attention, mlp.*'wq'"),
        (SWAP | {"swap_config.op_swap.op_name": "("}, r"op_swap.0.op_name.*regular expression"),
        (SWAP | {"context.mode": 1}, r"swap_config.swap: .* graph mode"),
        (SWAP | {"context.share_layer_graphs": True}, r"swap_config.swap: .*context.share_layer_graphs"),
        (STATE | {"context.jit_config.jit_level": "O2"}, r"optimizer.swap: .* O2"),
        ({"optimizer.swap": "perhaps"}, r"optimizer.swap"),
    ],
)
def test_what_cannot_be_offloaded_is_refused_by_name(keys, complaint):
    with pytest.raises(InputError, match=complaint):
        job_of(keys)


def test_a_first_generation_card_an_optimiser_with_its_own_update_and_a_small_host_are_refused(monkeypatch):
    with pytest.raises(InputError, match="(?s)optimizer.swap: it needs the fused kernels.*swap_config.swap: "):
        job_of(BOTH | {"model.model_config.compute_dtype": "float16"}, "Ascend910A")

    class Own(AdamW):
        def update(self, grads, rate, count):
            return super().update(grads, rate / 2, count)

    monkeypatch.setitem(registry.registered("optimizer"), "Own", Own)
    with pytest.raises(InputError, match="Own has an `update` of its own"):
        estimate_memory(job_of(STATE | {"optimizer": {"type": "Own", "swap": True}}))

    monkeypatch.setattr(offload, "host_memory_mib", lambda: int(1.5 * STATE_MIB))
    refuse_what_cannot_fit(job := job_of(STATE), "Ascend910B1", 1)
    with pytest.raises(InputError, match="optimizer.swap: the host would keep .* each of 2 card"):
        refuse_what_cannot_fit(job, "Ascend910B1", 2)


def test_the_memory_level_gives_way_on_a_card_and_a_cpu_sets_the_keys_aside():
    keys = BOTH | {"context.memory_optimize_level": "O1"}
    on_card, on_cpu = job_of(keys), job_of(keys | {"context.device_target": "CPU", "context.mode": 1})
    assert memory_optimize_level(on_card.recipe) == "O0" and "O1 runs as O0" in "".join(notes_on(on_card.recipe))
    assert not offloads_within(on_cpu.meta_model) and list(notes_on(on_cpu.recipe)) == []
    assert estimate_memory(on_cpu) == estimate_memory(job_of({"context.device_target": "CPU"}))


def test_check_and_plan_state_the_hosts_share_and_plan_counts_the_copies(capsys):
    def report(*words, keys):
        main([*words, "--json", "--config=llama/finetune_llama2_7b", *as_flags(LLAMA | keys)])
        return json.loads(capsys.readouterr().out)

    plain, state, both = (report("check", keys=keys)["estimated_memory"][0] for keys in ({}, STATE, BOTH))
    assert plain["host_mib"] == 0 and state["host_mib"] == pytest.approx(STATE_MIB, abs=2)
    assert plain["state_mib"] - state["state_mib"] == pytest.approx(STATE_MIB, abs=2)
    assert both["host_mib"] - state["host_mib"] == pytest.approx(ACTIVATIONS_MIB, abs=2)

    plain, both = (report("plan", "--devices=1", keys=keys)["plans"][0] for keys in ({}, BOTH))
    assert both["estimated_host_mib"] == pytest.approx(STATE_MIB + ACTIVATIONS_MIB, abs=2)
    # The state's two ways overlap, and those of the activations are in different passes.
    copying = (STATE_MIB + 2 * ACTIVATIONS_MIB) * 2**20 / 25e9
    assert both["estimated_step_seconds"] - plain["estimated_step_seconds"] == pytest.approx(copying, rel=0.02)


@pytest.mark.slow
def test_the_compiled_step_copies_it_all_and_never_has_the_whole_state_on_the_card():
    finished = command("rehearse", "--json", "--config=llama/finetune_llama2_7b", *as_flags(LLAMA | BOTH))
    assert finished.returncode == 0, finished.stderr[-3000:]
    rank = json.loads(finished.stdout)["ranks"][0]
    copied = STATE_MIB + ACTIVATIONS_MIB
    assert rank["offloaded_mib"] == pytest.approx({"to_host": copied, "to_card": copied}, abs=2)
    assert rank["peak_memory_mib"] < STATE_MIB


@pytest.mark.slow
def test_a_run_that_resumes_with_offload_ends_with_the_same_bits():
    """The model is deep enough for MindSpore to lose an update whose copy into the working weights is put off."""
    keys = {"num_samples": 32, "callbacks.1.save_checkpoint_steps": 2, "tensorboard": False, "use_parallel": False}
    keys |= {"model.model_config.num_hidden_layers": 6}
    words = ["-m", "mindtrain", "run", "--config=qwen3/tiny", *as_flags(settings_of("qwen3") | keys)]
    finished = on_virtual_cards(*words, "--output_dir=plain")
    assert finished.returncode == 0, finished.stderr[-3000:]
    shutil.copytree("plain", "out")
    shutil.rmtree("out/checkpoint/sft-00000004")

    resuming = [*words, "--output_dir=out", "--resume_training=True", *as_flags(BOTH)]
    finished = on_virtual_cards(*resuming, options=["--order=5"])
    assert finished.returncode == 0 and "after step 2 of 4" in finished.stdout + finished.stderr, finished.stderr[
        -3000:
    ]
    ours, theirs = (stored_tensors(Path(out) / "checkpoint/sft-00000004") for out in ("out", "plain"))
    assert any(name.startswith("adam_v/") for name in theirs)
    assert [name for name in theirs if not np.array_equal(ours[name], theirs[name])] == []
    assert [step["loss"] for step in metrics("out")] == [step["loss"] for step in metrics("plain")]
