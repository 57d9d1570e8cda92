"""OBS, against an S3 server on loopback: transfers, inputs, and a run that uploads as it goes."""

import itertools
import json
import os
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import metrics, random_samples, save_recipe, small_recipe
from s3_server import SECRET, ServedBucket, cut_reply, error_in_200, lost_reply, no_fault, self_signed, wait_for

from mindtrain import registry
from mindtrain.checkpoint.results import result_at
from mindtrain.cli import main
from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.storage import obs
from mindtrain.storage.downloads import downloaded
from mindtrain.training.callbacks import Callback
from mindtrain.training.trainer import Trainer


def fetch(address, **overrides):
    return downloaded(address, "data_url", load_recipe("quickstart", overrides))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_page_of_keys_arrives_and_a_longer_prefix_does_not(bucket):
    files = {f"part/{number}.txt": b"%d" % number for number in range(9)} | {"empty": b"", "数据 +%&.json": b"{}"}
    for name, data in (files | {"folder/": b""}).items():
        bucket.put(f"step_1/{name}", data)
    bucket.put("step_10/other", b"no")
    bucket.page_size = 5
    assert contents(fetch(f"{bucket.address}/step_1")) == files
    assert sum("prefix=step_1/" in path for _, path in bucket.requests) == 3


def test_a_node_downloads_once_and_then_only_what_has_changed(bucket):
    for name in "abc":
        bucket.put(f"data/{name}", b"old")
    with ThreadPoolExecutor(4) as workers:
        (folder,) = set(workers.map(fetch, [f"{bucket.address}/data"] * 4))
    bucket.put("data/a", b"new")
    bucket.delete("data/b")
    (folder / "not in the journal").touch()
    assert contents(fetch(f"{bucket.address}/data/")) == {"a": b"new", "c": b"old"}
    assert sorted(path for _, path in bucket.requests if "?" not in path) == ["data/a", "data/a", "data/b", "data/c"]
    assert fetch(f"s3://{bucket.name}/data/c").read_bytes() == b"old" and folder.is_relative_to(Path.cwd() / "cache")


@pytest.mark.parametrize("name", ["../../outside", "/absolute", "a/../../outside"])
def test_a_key_cannot_lead_out_of_its_folder(bucket, name):
    bucket.put("data/good", b"1")
    bucket.put(f"data/{name}", b"2")
    with pytest.raises(InputError, match="not a path inside it"):
        fetch(f"{bucket.address}/data")
    assert not contents(Path())


def test_a_download_waits_for_a_server_that_returns(bucket, caplog):
    bucket.put("data/a", b"1")
    bucket.go_away()
    with ThreadPoolExecutor(1) as background:
        folder = background.submit(fetch, f"{bucket.address}/data")
        wait_for(lambda: "Trying again" in caplog.text)
        bucket.come_back()
        assert contents(folder.result()) == {"a": b"1"}


def test_wrong_keys_no_keys_and_no_bucket_are_named(bucket, monkeypatch):
    with pytest.raises(InputError, match="data_url: OBS refused .* NoSuchBucket"):
        fetch("obs://no-such-bucket/data")
    monkeypatch.setenv("OBS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="403 SignatureDoesNotMatch"):
        fetch(f"{bucket.address}/data")
    monkeypatch.delenv("OBS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match="set OBS_SECRET_ACCESS_KEY in the environment"):
        fetch(f"{bucket.address}/data")


@pytest.mark.parametrize(("host", "is_trusted"), [("127.0.0.1", True), ("127.0.0.1", False), ("other.invalid", True)])
def test_a_certificate_must_be_trusted_and_name_the_host(moto_port, monkeypatch, host, is_trusted):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate := self_signed(host))
    bucket = ServedBucket(moto_port, tls)
    bucket.put("a", b"1")
    trust = {"SSL_CERT_FILE": certificate} if is_trusted else {}
    for name, value in (bucket.environment | trust | {"S3_VERIFY_SSL": "0"}).items():
        monkeypatch.setenv(name, value)
    try:
        if is_trusted and host == "127.0.0.1":
            assert obs.Bucket(bucket.address, "data_url", 5).listing().keys() == {"a"}
        else:
            with pytest.raises(InputError, match="certificate is not trusted"):
                obs.Bucket(bucket.address, "data_url", 5).listing()
    finally:
        bucket.go_away()


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("rows.jsonl", "is a file"),
        ("empty", "is empty"),
        ("absent", "there is no folder"),
        ("unrelated", "It holds a.jsonl, b.jsonl"),
        ("BUCKET/rows.jsonl", "is a file"),
        ("BUCKET/empty", "is empty"),
        ("obs:/bucket", "should be an address"),
    ],
)
def test_a_data_url_that_is_no_folder_of_data_is_refused(bucket, capsys, place, message):
    for folder in ("empty", "unrelated"):
        Path(folder).mkdir()
    for file in ("rows.jsonl", "unrelated/a.jsonl", "unrelated/b.jsonl"):
        Path(file).write_text("{}")
    bucket.put("rows.jsonl", b"{}")
    bucket.put("empty/", b"")
    assert main(["run", "--config", "quickstart", "--data_url", place.replace("BUCKET", bucket.address)]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("error: data_url: ") and message in error and not Path("output").exists()


@pytest.mark.parametrize(
    ("files", "loader", "expected"),
    [
        (["sft/train.jsonl", "train.jsonl"], {"data_files": "/mnt/sft/train.jsonl"}, "in/sft/train.jsonl"),
        (["a-1.json", "a-2.json", "b.json"], {"data_files": "a-*.json"}, "in/a-*.json"),
        (["alpaca.json", "README.md"], {"data_files": "path/to/data.json"}, "in/alpaca.json"),
        (["x/y.json", "z.json"], {"data_files": "${data_url}/x/y.json"}, "in/x/y.json"),
        (["0.mindrecord", "0.mindrecord.db"], {"dataset_dir": ""}, "in"),
        (["0.mindrecord", "tokenizer/vocab.model"], {"dataset_dir": "./corpus"}, "in"),
    ],
)
def test_where_the_data_is_found_in_data_url(files, loader, expected):
    for file in map(Path("in").joinpath, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    overrides = {"data_url": "in", "train_url": "out", "train_dataset.data_loader": {"type": "Any", **loader}}
    recipe = with_local_inputs(load_recipe("quickstart", overrides))
    assert recipe.train_dataset.data_loader.options == dict.fromkeys(loader, str(Path(expected).absolute()))
    assert recipe.output_dir == "out"


@registry.register("callback")
class AtStep(Callback):
    actions = {}

    def on_step_end(self, trainer, metrics):
        self.actions.get(metrics["step"], lambda trainer: None)(trainer)


@pytest.fixture
def train(bucket, tmp_path, monkeypatch):
    """Run twelve steps, saving every third and keeping three."""
    overrides = {
        "remote_save_url": f"{bucket.address}/run",
        "runner_config": {"epochs": 3, "batch_size": 2},
        "train_dataset.data_loader.shuffle": True,
        "callbacks": [
            {"type": "ObsMonitor"},
            {"type": "CheckpointMonitor", "save_checkpoint_steps": 3, "keep_checkpoint_max": 3},
            {"type": "AtStep"},
        ],
    }
    recipe = save_recipe(small_recipe(tmp_path, random_samples(range(4, 12)), overrides))

    def train(*words, at=None):
        monkeypatch.setattr(AtStep, "actions", at or {})
        return main(["run", "--config", recipe, *map(str, words)])

    return train


def saved(bucket):
    return [name.split("/")[0] for name in bucket.names("run/checkpoint/") if name.endswith("/manifest.json")]


def test_training_goes_on_through_an_outage_and_every_fault_and_the_bucket_catches_up(
    bucket, train, capsys, monkeypatch
):
    def come_back(trainer):
        assert not saved(bucket) and len(metrics("output")) == 11
        bucket.come_back()

    def expire_the_keys(forward):
        keys.write_text(bucket.rotate_keys())
        return forward()

    # The keys are among the outputs, and must not be uploaded with them.
    Path("output").mkdir()
    (keys := Path("output/keys.json")).write_text(bucket.rotate_keys())
    monkeypatch.setenv("OBS_CREDENTIALS_FILE", str(keys))
    monkeypatch.setattr(obs, "PART_BYTES", 20_000)
    bucket.put("run/checkpoint/CKP-00000001/rank_0.safetensors", b"An earlier job did not finish this upload.")
    bucket.page_size = 2
    bucket.faults = {
        "list": [cut_reply, error_in_200, no_fault, no_fault, no_fault, cut_reply, no_fault, error_in_200],
        "put": [error_in_200, lost_reply, expire_the_keys],
        "initiate": [error_in_200, cut_reply],
        "part": [error_in_200, lost_reply, expire_the_keys],
        "complete": [error_in_200, lost_reply, cut_reply],
        "head": [lost_reply],
        "delete": [error_in_200, lost_reply],
    }
    assert train(at={1: lambda _: bucket.go_away(), 11: come_back}) == 0
    assert not any(bucket.faults.values())
    keys.unlink()
    assert saved(bucket) == ["CKP-00000006", "CKP-00000009", "CKP-00000012"] == sorted(os.listdir("output/checkpoint"))
    local = {name: data for name, data in contents(Path("output")).items() if "/." not in f"/{name}"}
    assert {name: bucket.get(f"run/{name}") for name in bucket.names("run/")} == local
    written = [path.partition("?")[0] for method, path in bucket.requests if method in ("PUT", "POST")]
    for folder in (f"run/checkpoint/{name}" for name in saved(bucket)):
        in_order = [path for path, _ in itertools.groupby(path for path in written if folder in path)]
        assert in_order == [f"{folder}/rank_0.safetensors", f"{folder}/manifest.json"]
    assert SECRET not in str(capsys.readouterr()) and not any(SECRET.encode() in data for data in local.values())


def test_keys_that_expire_fail_the_last_upload_and_a_restart_makes_up_for_it(bucket, train, capsys, monkeypatch):
    assert train(at={1: lambda _: Path("keys.json").write_text(bucket.rotate_keys())}) == 1
    message = capsys.readouterr().err
    assert "The last upload failed" in message and "keys have expired" in message and SECRET not in message
    assert len(metrics("output")) == 12 and not saved(bucket)
    kept = {path.parent.name for path in Path("output/checkpoint").glob("*/manifest.json")}
    assert kept == {"CKP-00000006", "CKP-00000009", "CKP-00000012"}
    monkeypatch.setenv("OBS_CREDENTIALS_FILE", "keys.json")
    Path("output/checkpoint/CKP-00000006/rank_0.safetensors").unlink()
    assert train("--resume_training", True) == 0
    assert saved(bucket) == ["CKP-00000009", "CKP-00000012"] and bucket.get("run/metrics.jsonl").count(b"\n") == 12


def test_half_uploaded_checkpoints_are_passed_over_and_another_run_is_never_overwritten(bucket, train, capsys):
    assert train() == 0
    unbroken, last = metrics("output"), "run/checkpoint/CKP-00000012/rank_0.safetensors"
    weights = bucket.get(last)
    shutil.rmtree("output")
    bucket.delete("run/checkpoint/CKP-00000012/manifest.json")
    bucket.put(last, weights[:1000])
    bucket.delete("run/checkpoint/CKP-00000009/rank_0.safetensors")
    bucket.faults = {"list": [error_in_200], "get": [cut_reply, error_in_200] * 2, "copy": [error_in_200, lost_reply]}
    assert train("--resume_training", True) == 0 and not any(bucket.faults.values())
    printed = capsys.readouterr().out
    assert "CKP-00000009/rank_0.safetensors is missing" in printed and "CKP-00000006, after step 6" in printed
    assert [step["loss"] for step in metrics("output")] == [step["loss"] for step in unbroken]
    assert bucket.get(last) == weights and len(saved(bucket)) == 3

    assert train("--output_dir", "second", "--epochs", 1, "--seed", 1) == 0
    assert bucket.get(last) == weights and saved(bucket)[3:] == ["CKP_1-00000003", "CKP_1-00000004"]
    assert json.loads(bucket.get("run/metrics.1.jsonl").splitlines()[-1])["loss"] == unbroken[-1]["loss"]
    assert train() == 2
    assert "holds one run, and" in capsys.readouterr().err


def test_a_best_checkpoint_from_before_a_restart_on_an_empty_disk_is_fetched_whole(bucket, train, monkeypatch):
    monkeypatch.setattr(Trainer, "evaluate", lambda trainer: {"eval_loss": abs(trainer.step - 2)})
    words = ["--keep_best", True, "--train_dataset.validation_split", 1, "--eval_step_interval", 2]
    assert train(*words, "--runner_config.stop_step", 5) == 0
    shard = Path("output/checkpoint/CKP-00000002/rank_0.safetensors")
    best = shard.read_bytes()
    shutil.rmtree("output")
    assert train(*words, "--resume_training", True) == 0
    assert result_at(Path("output")) == shard.parent and shard.read_bytes() == best


def test_with_no_address_the_callback_does_nothing(bucket, train):
    assert train("--remote_save_url", "Please input obs url on AICC platform.") == 0
    assert not bucket.requests and len(metrics("output")) == 12
