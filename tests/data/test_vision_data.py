"""Images and conversations as rows, against transformers' processor and tiktoken."""

import base64
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiktoken
import transformers
from helpers import ready_job
from PIL import Image
from transformers.models.mllama import processing_mllama
from vision_helpers import STATISTICS, TEMPLATE, TEXT, TOKENIZER_FILE, picture, talk, vision_recipe

from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.data.vision import MllamaProcessor, MllamaTokenizer, images
from mindtrain.errors import InputError
from mindtrain.generation.request import read_request
from mindtrain.models.selection import choose_model
from mindtrain.training.feed import Feed
from mindtrain.training.job import prepare_job

LOADER = "train_dataset.data_loader"
PREDICTING = {"run_mode": "predict", "predict_data": "talk.json"}
TEXT_ONLY = {f"{LOADER}.text_only": True}
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SHAPES = [
    (1, 1), (1, 5000), (5000, 1), (2, 3), (3, 3), (3, 700), (37, 41), (300, 200), (559, 559), (560, 560), (561, 561),
    (560, 561), (561, 560), (560, 1120), (1120, 560), (1121, 560), (560, 1681), (1680, 560), (560, 2240), (2241, 560),
    (1120, 1120), (1121, 1121), (480, 640), (768, 1024), (1080, 1920), (1920, 1080), (333, 2000), (2000, 333),
    (700, 1500), (1500, 700), (1000, 2000), (49, 1127), (100, 5000), (3001, 2999), (187, 561), (4000, 900),
]  # fmt: skip


def dataset_of(records, overrides=None, folder="."):
    return ready_job(vision_recipe(folder, records, overrides)).datasets["train_dataset"]


def whole_batch(dataset):
    return dataset.batch(range(len(dataset)), np.arange(len(dataset)))


def refusal(records, overrides=None):
    with pytest.raises(InputError) as raised:
        dataset_of(records, overrides)
    return str(raised.value)


@pytest.fixture(scope="module")
def full_size():
    config = choose_model(load_recipe("mllama/finetune_11b", {"pretrained_model_dir": ""})).config
    return MllamaProcessor(config, "template")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_pixels_tiles_and_masks_match_transformers(full_size, shape):
    path = picture("a.bmp", *shape)
    ours = full_size.columns(np.array([[True]]), [[full_size.tiling.read(Path(path))]], 1)
    theirs = transformers.MllamaImageProcessor(size={"height": 560, "width": 560}, **STATISTICS)(Image.open(path))
    np.testing.assert_array_equal(ours.aspect_ratio_ids, theirs["aspect_ratio_ids"])
    np.testing.assert_array_equal(ours.aspect_ratio_mask, theirs["aspect_ratio_mask"])
    np.testing.assert_array_equal(ours.cross_attention_mask[:, 0], theirs["aspect_ratio_mask"])
    assert np.abs(ours.pixel_values - theirs["pixel_values"]).max() < 1e-6


@pytest.mark.parametrize("places", [[0], [7], [1, 2], [1, 4], [0, 1, 5], [1, 4, 5], [2, 3, 4], [0, 3, 7]], ids=str)
def test_each_token_sees_the_images_that_it_does_in_transformers(full_size, places):
    sizes = [(560, 560), (100, 1500), (700, 700)][: len(places)]
    processor, ids = full_size, np.isin(np.arange(8), places)
    tiles = [processor.tiling.read(Path(picture("a.bmp", *size))) for size in sizes]
    spans = processing_mllama.get_cross_attention_token_mask(ids.astype(int).tolist(), 1)
    theirs = processing_mllama.convert_sparse_cross_attention_mask_to_dense([spans], [[1, 3, 4][: len(places)]], 4, 8)
    np.testing.assert_array_equal(processor.columns(ids[None], [tiles], len(places)).cross_attention_mask, theirs)


def test_a_changed_tiktoken_file_is_read_again(monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "cache")
    path, lines = Path("tokenizer.model").absolute(), TOKENIZER_FILE.read_text().splitlines(keepends=True)
    for ranks in (257, 256):
        path.write_text("".join(lines[:ranks]))
        source = SimpleNamespace(pretrained_model_dir="", trust_remote_code=False)
        assert MllamaTokenizer(source, str(path)).load().vocab_size == ranks
    assert os.environ["TIKTOKEN_CACHE_DIR"] == "cache" and not Path("cache").exists()


def test_a_tiktoken_file_splits_text_as_tiktoken_does():
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, TOKENIZER_FILE.open())}
    theirs = tiktoken.Encoding("tiny", pat_str=WORD_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ours = dataset_of([talk("?", "!")], TEXT_ONLY).loader.tokenizer().tokenizer
    for text in (
        "What is this? It's a yellow triangle,\n\n\n a greenish squar 1012131",
        " \tÜber 图片 🙂\r\n\x00\xad  ",
    ):
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text)
        assert ours.decode(theirs.encode(text)) == text
    # With the released file's 128,000 ranks, these are 128000, 128004, 128009, 128012 and 128256.
    marks = [
        "<|begin_of_text|>",
        "<|finetune_right_pad_id|>",
        "<|eot_id|>",
        "<|reserved_special_token_3|>",
        "<|image|>",
    ]
    assert [number - len(ranks) for number in ours.convert_tokens_to_ids(marks)] == [0, 4, 9, 12, 256]


def inline(path):
    return f"<|reserved_special_token_3|>{path}<|reserved_special_token_4|>"


def test_only_the_assistants_words_and_the_end_of_its_turns_are_taught():
    picture("a.png", 16, 16)
    turns = [("system", "Hm"), ("user", f"{inline('a.png')}<|image|>A"), ("assistant", "<|text|>B"), ("user", "C")]
    dataset = dataset_of([{"conversations": [{"from": r, "value": v} for r, v in [*turns, ("gpt", "D")]]}])
    header = "<|start_header_id|>{}<|end_header_id|>".format
    assert dataset.show(0).splitlines()[0].strip().replace("\\n", "\n") == (
        f"<|begin_of_text|>{header('system')}\n\nHm<|eot_id|>{header('user')}\n\n<|image|>A<|eot_id|>"
        f"{header('assistant')}[[\n\nB<|eot_id|>]]{header('user')}\n\nC<|eot_id|>{header('assistant')}[[\n\nD<|eot_id|>]]"
    )


def test_every_form_of_a_record_gives_the_same_row(tmp_path):
    (tmp_path / "data" / "photos").mkdir(parents=True)
    absolute, name = picture(tmp_path / "data" / "photos" / "图 1.png", 20, 40), "photos/图 1.png"
    picture("beside the job.png", 20, 40), picture("data/cafe\u0301.png", 20, 40)

    def messages(content, **fields):
        return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A"}], **fields}

    records = [
        talk(f"{inline(absolute)}<|image|>Q", "A"),
        talk(f"{inline(name)}Q", "A"),
        talk("<image>Q", "A", image=name),
        talk("<|image|>Q", "A", images=[name]),
        talk("Q", "A", image=name.replace("/", "\\")),
        talk("<image>Q", "A", Image="caf\xe9.png"),
        talk("Q", "A", image="beside the job.png"),
        messages([{"type": "image", "image": name}, {"type": "text", "text": "Q"}]),
        messages([{"type": "image"}, {"type": "text", "text": "Q"}], images=[name]),
        {"instruction": "Q", "output": "A", "image": name},
    ]
    batch = whole_batch(dataset_of(records, folder="data"))
    assert batch.aspect_ratio_ids[0].tolist() == [2, 0]
    for column in batch:
        np.testing.assert_array_equal(column, np.broadcast_to(column[:1], column.shape))
    elsewhere = dataset_of([talk("Q", "A", image="图 1.png")], {f"{LOADER}.image_dir": "data/photos"})
    np.testing.assert_array_equal(whole_batch(elsewhere).pixel_values[0], batch.pixel_values[0])


def test_text_only_rows_and_images_that_are_cut_off_leave_their_slots_empty():
    picture("a.png", 16, 32)
    late = talk("Q", "A", "x" * 64 + "<image>", "B", image="a.png")
    dataset = dataset_of([talk("What is <image> in SVG?", "A tag"), late, talk("Q", "A", image=["a.png"] * 3)],
                         {f"{TEMPLATE}.max_num_images": None})  # fmt: skip
    batch = whole_batch(dataset)
    assert batch.aspect_ratio_ids.tolist() == [[0, 0, 0], [0, 0, 0], [2, 2, 2]] and "<image>" in dataset.show(0)
    assert not batch.pixel_values[:2].any() and not batch.cross_attention_mask[:2].any()


def test_data_with_no_image_is_refused_unless_the_recipe_says_that_it_is_text():
    misspelt = [talk("<image>Q", "A", img=picture("a.png", 4, 4))]
    assert f"{LOADER}.text_only: no record of talk.json names an image" in refusal(misspelt)
    assert not whole_batch(dataset_of(misspelt, TEXT_ONLY)).pixel_values.any()
    assert "it is True, but talk.json names images" in refusal([talk("Q", "A", image="a.png")], TEXT_ONLY)


def test_a_path_that_leads_to_two_different_pictures_is_refused():
    Path("data").mkdir()
    records = [talk("Q", "A", image=picture("a.png", 4, 4))]
    picture("data/a.png", 4, 4)
    dataset_of(records, folder="data")
    picture("data/a.png", 4, 4, seed=1)
    with pytest.raises(InputError, match=f"could be 'data/a.png' or './a.png'. Set {LOADER}.image_dir"):
        dataset_of(records, folder="data")


def test_a_prompt_is_the_start_of_the_training_row():
    picture("a.png", 30, 30)
    dataset = dataset_of([talk("<image>Q", "A", image="a.png")])
    batch = whole_batch(dataset)
    request = read_request(prepare_job(vision_recipe(".", [talk("<image>Q", "A", image="a.png")], PREDICTING), 1))
    ids, columns = request.prompts[0].input_ids, request.image_columns(request.prompts)
    assert list(ids) == batch.input_ids[0, : batch.lengths[0, 0] - 2].tolist()
    np.testing.assert_array_equal(columns.pixel_values, batch.pixel_values[:, :1])
    np.testing.assert_array_equal(*(each.cross_attention_mask[:, : len(ids), :1] for each in (columns, batch)))


def test_a_hugging_face_folder_gives_its_tokenizer_and_its_statistics():
    records = [talk("<image>What is this?", "a red circle", image=picture("a.png", 16, 16))]
    halves = {f"{TEMPLATE}.image_mean": [0.5] * 3, f"{TEMPLATE}.image_std": [0.25] * 3}
    first = dataset_of(records, halves)
    first.loader.tokenizer().save_pretrained(Path("folder"))
    Path("folder/config.json").write_text("{}")
    by_name = dataset_of(records, halves | {"train_dataset.tokenizer.vocab_file": "folder"})
    unstated = dict.fromkeys([*halves, "train_dataset.tokenizer"]) | {"pretrained_model_dir": "folder"}
    for other in (by_name, dataset_of(records, unstated)):
        np.testing.assert_equal(whole_batch(other), whole_batch(first))
    pixels = np.asarray(Image.open("a.png")).transpose(2, 0, 1)
    np.testing.assert_allclose(whole_batch(first).pixel_values[0, 0, 0], (pixels / 255 - 0.5) * 4, atol=1e-6)


def palette_with_a_clear_colour():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 10, 20])
    image.info["transparency"] = 1
    return image


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (4, 4), 90), "png", (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "bmp", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 90 * 257), "png", (90, 90, 90)),
        (Image.new("CMYK", (8, 8), (255, 0, 55, 0)), "jpg", (0, 255, 200)),
        (Image.new("RGB", (4, 4), (200, 10, 20)).quantize(), "gif", (200, 10, 20)),
        (palette_with_a_clear_colour(), "png", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (200, 0, 0, 51)), "png", (244, 204, 204)),
        (Image.new("LA", (4, 4), (0, 0)), "png", (255, 255, 255)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_kind_of_pixel_comes_out_as_a_viewer_shows_it(image, suffix, colour):
    image.save(path := Path(f"a.{suffix}"))
    images.check_image(path)
    assert np.abs(np.asarray(images.read_image(path), int) - colour).max() <= 1


def test_a_photo_is_turned_upright_before_it_is_tiled():
    upright = Image.open(picture("upright.png", 48, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise to view it
    upright.rotate(90, expand=True).save("sideways.png", exif=exif)
    batch = whole_batch(dataset_of([talk("Q", "A", image=name) for name in ("upright.png", "sideways.png")]))
    assert batch.aspect_ratio_ids[:, 0].tolist() == [7, 7]
    np.testing.assert_array_equal(batch.pixel_values[0], batch.pixel_values[1])


def test_bad_images_are_all_named_with_their_records_before_training():
    for name in ("good.png", "cut.png", "cut.jpg"):
        picture(name, 64, 64)
    for name in ("cut.png", "cut.jpg"):
        os.truncate(name, os.path.getsize(name) // 2)
    Path("page.jpg").write_text("<html>Not found</html>")
    Image.new("1", (9000, 9000)).save("large.png")
    Image.new("1", (14000, 14000)).save("huge.png")
    Image.new("1", (65_536, 1)).save("thin.png")
    os.mkfifo("pipe.png")
    reasons = {
        "absent.png": "there is no image file 'absent.png'",
        "pipe.png": "there is no image file 'pipe.png'",
        "cut.png": "'cut.png' cannot be read",
        "cut.jpg": "'cut.jpg' cannot be read",
        "page.jpg": "'page.jpg' is damaged, or is not one of JPEG, PNG",
        "large.png": "'large.png' has 9000 x 9000 pixels, and the limit is 80,000,000",
        "thin.png": "'thin.png' has 65536 x 1 pixels, and the limit on a side is 65,535",
        "huge.png": "'huge.png' has too many pixels: the limit is 80,000,000",
    }
    lines = refusal([talk("Q", "A", image=name, id=name) for name in ("good.png", *reasons)]).splitlines()
    assert len(lines) == len(reasons)
    for number, (line, (name, reason)) in enumerate(zip(lines, reasons.items()), 2):
        assert line.startswith("talk.json") and f"record {number} (id '{name}'): {reason}" in line


@pytest.mark.parametrize(
    ("record", "overrides", "message"),
    [
        (talk("<image><image>", "A", image="a.png"), {}, "record 1: it names 1 image(s), but its turns have 2"),
        (talk("<|image|>", "A"), {}, "record 1: it names 0 image(s), but its turns have 1"),
        (talk("Q", "A", image=["a.png"] * 3), {}, f"it has 3 images, but {TEMPLATE}.max_num_images is 2"),
        (talk("Q", "A", image="a.png", images=["b.png"]), {}, "its 'image' and its 'images' name different files"),
        (talk("Q", "A", image=7), {}, "record 1: an image should be a path, not 7"),
        (talk("Q", "A", image="https://example.com/a.png"), {}, "record 1: its image is a URL"),
        (talk(inline("a.png")[:-5], "A"), {}, "record 1: an image's path must stand between"),
        (talk(inline("a.png"), "A", image="a.png"), {}, "both inside its turns and beside them"),
        (talk("Q", image="a.png"), {}, "record 1: 'conversations' has no assistant turn"),
        (talk("Q" * 64, "A"), TEXT_ONLY, "no row has a token to learn from within seq_length 64"),
        (talk("Q", "A"), {f"{TEXT}.vocab_size": 512}, "tokenizer: it needs a vocab_size of 576, not 512"),
        (talk("Q", "A"), {"train_dataset.tokenizer.vocab_file": "a.png"}, "a.png, line 1: a tiktoken file has"),
        (talk("Q", "A"), {"train_dataset.tokenizer.pad_token": "<pad>"}, "pad_token: '<pad>' is not in the vocabulary"),
        (talk("Q", "A"), {"train_dataset.tokenizer": {"type": "ByteTokenizer"}}, "not Llama 3.2 Vision's tokenizer"),
        (
            talk("Q", "A"),
            TEXT_ONLY | {"do_eval": True, "eval_dataset_task": None},
            "eval_dataset_task.type: to read images",
        ),
        (talk("Q", "A"), {f"{TEMPLATE}.mode": "predict"}, "mode: 'predict' makes prompts with no labels"),
    ],
)
def test_bad_records_and_keys_are_named(record, overrides, message):
    picture("a.png", 4, 4)
    assert message in refusal([record], overrides)


@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_workers_hold_only_the_coming_steps_and_name_an_image_that_went_bad(processes):
    records = [talk("Q", "A", image=picture(f"{number}.png", 16, 16, number)) for number in range(12)]
    job = ready_job(vision_recipe(".", records, {"train_dataset.python_multiprocessing": processes}))
    dataset = job.datasets["train_dataset"]
    feed = Feed(dataset, job.samplers["train_dataset"], job.layout, 0)
    Path("9.png").write_text("overwritten since the check")
    mean, std = STATISTICS.values()
    for step in range(9):
        expected = (np.asarray(Image.open(f"{step}.png")) / 255 - mean) / std
        np.testing.assert_allclose(feed.columns(step).pixel_values[0, 0, 0].transpose(1, 2, 0), expected, atol=1e-6)
        assert list(dataset.decoder.expected) == [step, step + 1, step + 2]
    # Through MindSpore's pipeline too, where the device would otherwise wait for the rows in vain.
    assert len(list(feed.pipeline(range(7, 12)).create_tuple_iterator(num_epochs=1))) == 2
    feed.wait_for(8)
    with pytest.raises(InputError, match="record 10: '9.png' is damaged"):
        feed.wait_for(9)


def test_other_pixels_are_another_dataset_but_a_moved_folder_is_not():
    records = [talk("Q", "A", image="odd.png" if number == 1 else "a.png") for number in range(200)]
    for folder, seed in (("here", 0), ("there", 0), ("repainted", 1)):
        Path(folder).mkdir()
        picture(f"{folder}/a.png", 4, 4), picture(f"{folder}/odd.png", 4, 4, seed)
    first, moved, repainted = (dataset_of(records, folder=at) for at in ("here", "there", "repainted"))
    assert first.fingerprint() == moved.fingerprint() != repainted.fingerprint()
    assert first.sampled_fingerprint() == repainted.sampled_fingerprint() == "81b27d5b4a4f545f"
    Path("here/odd.png").unlink()
    assert first.fingerprint() == moved.fingerprint(), "it is worked out once"


def test_on_one_device_check_says_that_the_full_model_does_not_fit_and_what_would(capsys):
    words = ["check", "--json", "--config", "mllama/finetune_11b", "--pretrained_model_dir=", "--use_parallel=False"]
    assert main(words) == 2  # it also has neither weights nor data
    report = json.loads(capsys.readouterr().out)
    assert report["fits"] is False and "would fit with --use_parallel True (8 device(s)" in report["errors"][-1]
    assert [remedy["devices"] for remedy in report["would_fit"]] == [8, 1, 1]
    for remedy in report["would_fit"]:
        main(words + [f"--{key}={value}" for key, value in remedy["overrides"].items()])
        assert json.loads(capsys.readouterr().out)["fits"] is True
