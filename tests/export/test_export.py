"""An export is the trained model, prompted as it was trained, or is refused. No model is compiled here."""

import json
from pathlib import Path

import jinja2
import pytest
import tokenizers
import torch
import transformers
from helpers import ready_job, small_recipe, torch_model
from weight_helpers import DYNAMIC, SETTINGS, edit_config, job_for, save_at_mp

from mindtrain.cli import main
from mindtrain.config.conversations import ConversationKeys
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError, MindtrainError
from mindtrain.export import exporting
from mindtrain.export.exporting import export
from mindtrain.generation.templating import PromptEncoder


def saved_with(**settings):
    job = job_for(".", **{f"{SETTINGS}.{key}": value for key, value in settings.items()})
    return save_at_mp(job, Path("saved").resolve(), 1)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("bloom", "hidden_act", "fast_gelu"),
        ("bloom", "expand_ratio", 2),
        ("qwen3_moe", "capacity_factor", 2.9),
        ("qwen3", "mlp_bias", True),
    ],
)
def test_what_transformers_cannot_express_needs_approximate(family, key, value, capsys):
    torch_model(family).config.save_pretrained("model")
    words = ["export", str(saved_with(**{key: value})), "exported"]
    assert main(words) == 2
    refusal = capsys.readouterr().err
    assert f"{key}: " in refusal and "--approximate" in refusal and not Path("exported").exists()
    assert main([*words, "--approximate"]) == 0
    assert transformers.AutoConfig.from_pretrained("exported").model_type == family


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", DYNAMIC),
        (
            "qwen3",
            dict(use_sliding_window=True, sliding_window=16, layer_types=["sliding_attention", "full_attention"]),
        ),
    ],
)
def test_an_export_is_the_same_model_past_the_length_that_was_trained(family, changes):
    original, ids = torch_model(family, "model", **changes), torch.arange(40)[None]
    export(saved_with(), Path("exported"))
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported", attn_implementation="eager")
    assert torch.equal(exported(ids).logits, original(ids).logits)


def test_no_stale_key_of_the_pretrained_config_wins_in_an_export():
    torch_model("bloom").config.save_pretrained("model")
    edit_config(n_embed=48, num_attention_heads=6)
    export(saved_with(hidden_size=24, num_heads=2), Path("exported"))
    config = transformers.AutoConfig.from_pretrained("exported")
    assert (config.hidden_size, config.n_head) == (24, 2)


def test_a_folded_scale_is_not_also_left_in_the_config():
    torch_model("qwen3_moe", "model")
    edit_config(routed_scaling_factor=2.0)
    export(saved_with(routed_scaling_factor=2.0), Path("exported"))
    assert "routed_scaling_factor" not in json.loads(Path("exported/config.json").read_text())


def test_an_empty_folder_is_filled_in_place_and_left_empty_by_a_failure(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    saved = saved_with()
    Path("disk/lost+found").mkdir(parents=True)
    monkeypatch.chdir("disk")
    with monkeypatch.context() as patch, pytest.raises(MindtrainError, match="No space left"):
        patch.setattr(exporting, "write_json", full_disk)
        export(saved, Path())
    assert [path.name for path in Path().iterdir()] == ["lost+found"]
    export(saved, Path())
    # Had the folder been replaced, which a mount point cannot be, the working directory would now be gone.
    assert sorted(path.name for path in Path().iterdir()) == ["config.json", "lost+found", "model.safetensors"]
    with pytest.raises(InputError, match="not empty: it holds config.json"):
        export(saved, Path())


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def exported_tokenizer(record, has_bos=False, **tokenizer_keys):
    """Return the tokenizer of an export after training on `record` as alpaca, and that record's tokens and labels."""
    tokenizer = ByteTokenizer().load()
    if has_bos:
        tokenizer.bos_token = "<|system|>"
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<|system|> $A", special_tokens=[("<|system|>", tokenizer.bos_token_id)]
        )
    tokenizer.save_pretrained("base")
    handler = {"type": "AlpacaInstructDataHandler", "tokenizer": {"pretrained_model_dir": "base", **tokenizer_keys}}
    job = ready_job(small_recipe(".", [record], {f"{SETTINGS}.seq_length": 600}, [handler]))
    dataset, saved = job.datasets["train_dataset"], save_at_mp(job, Path("saved"), 1)
    dataset.loader.tokenizer().save_pretrained(saved / "tokenizer")
    export(saved, Path("exported"))
    return transformers.AutoTokenizer.from_pretrained("exported"), dataset.sample(0)


CHAT = [turn("system", "Be brief."), turn("user", "Hi"), turn("assistant", "Hello<|end|>"), turn("user", "A bird?")]


@pytest.mark.parametrize(
    ("record", "asked", "has_bos"),
    [
        ({"instruction": "Name a {bird}."}, [turn("user", "Name a {bird}.")], False),
        ({"instruction": "Translate.", "input": "鹪鹩"}, [turn("user", "Translate.", input="鹪鹩")], True),
        ({"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "A bird?"}, CHAT, False),
        ({"messages": [*CHAT, turn("assistant", "Wren.")]}, CHAT, True),
    ],
)
def test_an_alpaca_export_prompts_the_model_as_it_was_trained(record, asked, has_bos):
    tokenizer, sample = exported_tokenizer(record | {"output": "Wren."}, has_bos)
    trained, answer = sample.input_ids.tolist(), tokenizer.encode("ASSISTANT: Wren.<|end|>", add_special_tokens=False)
    assert (trained[0] == tokenizer.bos_token_id) == has_bos
    assert tokenizer.apply_chat_template([*asked, turn("assistant", "Wren.")]) == trained
    assert tokenizer.apply_chat_template(asked, add_generation_prompt=True) + answer == trained
    with pytest.raises(jinja2.TemplateError, match="was trained on"):
        tokenizer.apply_chat_template([turn("tool", "7")])


def test_predicting_from_an_alpaca_run_as_chat_gives_the_alpaca_prompt():
    tokenizer, _ = exported_tokenizer({"instruction": "A bird?", "output": "Wren."})
    wordings = (PromptEncoder(tokenizer, template, ConversationKeys(), 1000, None) for template in ("chat", "alpaca"))
    as_chat, as_alpaca = (list(wording.to_continue({"prompt": "A fish?"}, Path())) for wording in wordings)
    assert as_chat == as_alpaca


def test_a_chat_template_that_the_recipe_names_is_exported_as_it_is():
    own = "{{ messages[0].content }}"
    assert exported_tokenizer({"instruction": "A bird?", "output": "Wren."}, chat_template=own)[0].chat_template == own


def test_a_reward_models_tokenizer_words_a_pair_as_it_was_trained():
    keys = {"model.arch.type": "LlamaRewardModel", "train_dataset.tokenizer": {"type": "ByteTokenizer"}}
    record = {"prompt": "A bird? ", "chosen": "Wren.", "rejected": "Cod."}
    dataset = ready_job(small_recipe(".", [record], keys | {f"{SETTINGS}.seq_length": 128})).datasets["train_dataset"]
    pair, talk = dataset.pair(0), [turn("user", "A bird? "), turn("assistant", "Wren.")]
    assert dataset.loader.tokenizer().apply_chat_template(talk) == pair.input_ids[0, : pair.lengths[0]].tolist()
