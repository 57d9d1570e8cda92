"""The time-outs that every entry point raises, and slow work that the ranks wait out between collectives."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from faulty_jobs import job_environment

from mindtrain import runner
from mindtrain.background import on_main_thread
from mindtrain.cluster import inputs
from mindtrain.config.recipe import load_recipe
from mindtrain.data.workers import map_in_order
from mindtrain.errors import InputError, MindtrainError
from mindtrain.parallel import host_group
from mindtrain.parallel.host_group import HostGroup

RAISED = {"MS_NODE_TIMEOUT": "7200", "HCCL_CONNECT_TIMEOUT": "7200", "HCCL_EXEC_TIMEOUT": "7200"}
# This is what importing MindSpore does, in a hundredth of the time. test_cluster.py has the real msrun do it.
IMPORT_MINDSPORE = "sys.modules['mindspore'] = sys; os.environ.setdefault('HCCL_CONNECT_TIMEOUT', '600')"
_SHOW = "import json, os, mindtrain; print(json.dumps(dict(os.environ)))"


def time_outs(before="pass", role=None, **given):
    """Return the time-outs after `before` has run, in that program itself or in a process that it starts as msrun."""
    as_msrun = f"os.environ['MS_ROLE'] = {role!r}; subprocess.run([sys.executable, '-c', {_SHOW!r}])"
    program = f"import os, subprocess, sys; {before}; {as_msrun if role else _SHOW}"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program], env=job_environment() | given))
    return {name: found[name] for name in RAISED}


@pytest.mark.parametrize("before", ["pass", IMPORT_MINDSPORE])
@pytest.mark.parametrize("role", [None, "MS_WORKER"])
def test_time_outs_are_raised_and_a_users_own_are_kept_even_if_they_equal_mindspores(before, role):
    assert time_outs(before, role) == RAISED
    own = {"MS_NODE_TIMEOUT": "30", "HCCL_CONNECT_TIMEOUT": "600", "HCCL_EXEC_TIMEOUT": "0"}
    assert time_outs(before, role, **own) == own


def test_a_bare_scheduler_still_reports_a_dead_rank_in_minutes():
    small, large = (time_outs(role="MS_SCHED", MS_WORKER_NUM=count)["MS_NODE_TIMEOUT"] for count in ("128", "256"))
    assert (small, large) == ("180", "900")


@pytest.fixture
def polls(monkeypatch):
    """What this rank gave to each AllReduce. The other rank is busy for the first three."""
    given = []

    def all_reduce(values):
        assert threading.current_thread() is threading.main_thread()
        given.append(values[0])
        return np.add(values, len(given) <= 3)

    monkeypatch.setattr(host_group, "_all_reduce", all_reduce)
    monkeypatch.setattr(host_group, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(HostGroup, "gather", lambda _, value: [None, value])
    return given


def test_a_rank_keeps_meeting_the_others_while_it_works_and_the_main_thread_drives_the_device(polls):
    def work():
        while len(polls) < 5:
            pass
        return threading.current_thread(), on_main_thread(threading.current_thread)

    worked_on, called_on = HostGroup(1, 2).patiently(work)
    assert worked_on is not called_on is threading.main_thread()
    assert polls[:5] == [1] * 5 and polls[-2:] == [0, 0]


def test_a_rank_that_has_failed_waits_for_the_others_and_keeps_its_kind_of_error(polls, caplog):
    def refuse():
        raise InputError("data_files: no such file.")

    with pytest.raises(InputError, match="data_files"):
        HostGroup(1, 2).patiently(lambda: on_main_thread(refuse))
    assert len(polls) >= 5 and "no such file. The run ends when" in caplog.text
    with pytest.raises(MindtrainError, match="Rank 1: KeyError"):
        HostGroup(1, 2).patiently(lambda: {}["a slip"])
    assert '{}["a slip"]' in caplog.text


def test_the_other_ranks_fail_with_the_same_exit_code(polls, monkeypatch):
    monkeypatch.setattr(HostGroup, "any", lambda *_: True)
    monkeypatch.setattr(HostGroup, "gather", lambda _, value: [value, [["one.", "two."], True]])
    with pytest.raises(InputError) as raised:
        HostGroup(0, 2).patiently(lambda: None)
    assert raised.value.problems == ["one.", "two."]


def test_tokenising_processes_are_forked_by_the_main_thread(polls, monkeypatch):
    forked_on, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forked_on.append(threading.current_thread()) or fork())
    assert HostGroup(1, 2).patiently(lambda: list(map_in_order(abs, range(-8, 0), 2, True))) == list(range(8, 0, -1))
    assert forked_on == [threading.main_thread()] * 2


@pytest.mark.parametrize("is_inside_data_url", [False, True])
def test_no_more_than_a_models_config_is_downloaded_before_the_join(is_inside_data_url, monkeypatch):
    fetched, joined = [], []
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    Path("config.json").write_text(json.dumps(config | {"num_attention_heads": 2, "vocab_size": 260}))
    monkeypatch.setattr(inputs, "downloaded", lambda address, *_, **__: fetched.append(address) or Path("config.json"))
    monkeypatch.setattr(runner, "device_problems", lambda _: [])
    monkeypatch.setattr(runner, "join_ranks", lambda _, layout: joined.append(layout) or 0)
    keys = {"data_url": "obs://bucket/inputs", "replan_to_fit": True, "seq_length": 128}
    keys |= {"pretrained_model_dir": "llama" if is_inside_data_url else "obs://bucket/llama/"}
    keys |= {
        "parallel_config": {"model_parallel": 4, "data_parallel": 1, "pipeline_stage": 1},
        "runner_config.batch_size": 4,
        "recompute_config.recompute": False,
    }
    recipe, hosts = runner._join(load_recipe("llama/finetune_8b", keys), 4)
    if is_inside_data_url:
        assert (fetched, joined, hosts.ranks) == ([], [], 1)
    else:
        assert fetched == ["obs://bucket/llama/config.json"] and recipe.pretrained_model_dir == "obs://bucket/llama/"
        assert joined[0].mp == recipe.parallel_config.model_parallel <= 2, "four ranks cannot split two heads"
