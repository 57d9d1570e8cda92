"""The launchers' own connections, on loopback: who is let in, and what they agree on."""

import contextlib
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from s3_server import free_port, wait_for

from mindtrain.cluster import launcher, links, meeting
from mindtrain.cluster.checking import Check
from mindtrain.cluster.hangs import Status
from mindtrain.cluster.job_key import SECRET_VARIABLE, job_key, shared_settings
from mindtrain.cluster.links import Link
from mindtrain.cluster.meeting import Meeting
from mindtrain.cluster.peers import Peers
from mindtrain.cluster.plan import Ending, Plan
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError, MindtrainError

KEY, SHAPE = b"the job's key", (2, 1)


def plan_of(node, port=0, **changes):
    plan = Plan([], 2, 1, node, "127.0.0.1", port, Path("logs"), 60, 60, 60, 0, [], [], KEY)
    return replace(plan, **changes)


@pytest.fixture
def linked():
    """Return a function that connects a caller with a key to node 0. Each end has then read the other's challenge."""
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as held:

        def link(callers_key=KEY):
            caller = Link(socket.create_connection(listener.getsockname()), callers_key, SHAPE, is_caller=True)
            answerer = Link(listener.accept()[0], KEY, SHAPE, is_caller=False)
            for end in (caller, answerer):
                held.callback(end.close)
                wait_for(lambda end=end: list(end.receive()) or end.peers_shape)
            return caller, answerer

        yield link


def heard_until_closed(link):
    heard = []
    wait_for(lambda: heard.extend(link.receive()) or not link.is_open, 20)
    return heard


def signed_line(link, **message):
    """Return the bytes that an eavesdropper would see."""
    lines = []
    link._send_line = lines.append
    link.send(**message)
    del link._send_line
    return lines[0] + b"\n"


def test_a_caller_with_another_key_is_refused_and_both_ends_know(linked):
    caller, answerer = linked(b"a guess")
    caller.send(node=1)
    assert heard_until_closed(answerer) == [] == heard_until_closed(caller)
    assert answerer.is_refused and caller.is_refused


def test_an_overheard_message_is_of_no_use_again_elsewhere_altered_or_sent_back(linked):
    caller, answerer = linked()
    caller.connection.sendall((line := signed_line(caller, node=1)) * 2)
    assert [message.node for message in heard_until_closed(answerer)] == [1]

    caller, answerer = linked()
    caller.connection.sendall(line)
    assert heard_until_closed(answerer) == []

    caller, answerer = linked()
    caller.connection.sendall(signed_line(caller, node=1).replace(b":1", b":2"))
    assert heard_until_closed(answerer) == []

    caller, answerer = linked()
    answerer.connection.sendall(signed_line(caller, stop=True))
    assert heard_until_closed(caller) == []


@pytest.mark.parametrize(
    "body", [b"[" * 100_000, b'{"ending": {"code": "none"}}', b"\xff"], ids=["deep", "type", "bytes"]
)
def test_even_a_signed_message_that_is_malformed_only_closes_the_link(linked, body):
    caller, answerer = linked()
    caller.send(node=1)
    wait_for(lambda: list(answerer.receive()))
    with ThreadPoolExecutor(1) as background:
        background.submit(caller._send_line, b"%s %s" % (caller._signature(True, 1, body), body))
        assert heard_until_closed(answerer) == []


@pytest.mark.parametrize(("is_proven", "limit"), [(False, 1024), (True, links.MAX_MESSAGE_BYTES)])
def test_a_line_that_goes_on_past_the_limit_closes_the_link(linked, is_proven, limit):
    caller, answerer = linked()
    if is_proven:
        caller.send(node=1)
        wait_for(lambda: list(answerer.receive()))
    caller.connection.setblocking(True)
    with ThreadPoolExecutor(1) as background:
        background.submit(caller.connection.sendall, b"x" * limit)
        assert heard_until_closed(answerer) == []


@pytest.fixture
def meet(monkeypatch):
    """Return a function that starts a node's meeting in the background, and returns its future."""
    monkeypatch.setattr(meeting, "_TICK_SECONDS", 0.01)
    port, is_over = free_port(), []
    with contextlib.ExitStack() as held, ThreadPoolExecutor(4) as background:

        def start(node, resume_since=None, **changes):
            each = held.enter_context(contextlib.closing(Meeting(plan_of(node, port, **changes), resume_since)))
            future = background.submit(each.hold, lambda: bool(is_over))
            wait_for(lambda: node > 0 or each._listener)
            future.meeting = each
            return future

        start.port = port
        yield start
        is_over.append(True)


@pytest.mark.parametrize("known", [(None, None), (5.0, None), (None, 5.0), (7.0, 5.0), (0.0, 5.0)])
def test_all_nodes_learn_when_the_job_first_started(meet, known):
    nodes = [meet(node, since) for node, since in enumerate(known)]
    earliest = min((since for since in known if since is not None), default=None)
    assert [node.result(30) and node.meeting.resume_since for node in nodes] == [earliest] * 2


def test_a_node_of_another_job_is_told_why_and_the_right_one_still_gets_in(meet, capsys):
    first = meet(0)
    with pytest.raises(InputError, match=f"not of the same job.*{SECRET_VARIABLE}"):
        meet(1, key=b"another job's").result(30)
    with pytest.raises(InputError, match=r"\(4, 2\) here, but \(2, 1\) on node 0"):
        meet(1, workers=4, local_workers=2).result(30)
    assert not first.done() and capsys.readouterr().err.count("turned away a caller") == 1
    assert meet(1).result(30) == first.result(30) == ("127.0.0.1", meet.port)


def test_callers_that_say_nothing_cannot_keep_a_node_out(meet, monkeypatch):
    monkeypatch.setattr(meeting, "_MOST_UNPROVEN_CALLERS", 8)
    first = meet(0)
    with contextlib.ExitStack() as held:
        silent = [held.enter_context(socket.create_connection(("127.0.0.1", meet.port), 30)) for _ in range(40)]
        assert meet(1).result(30) == first.result(30)
        assert silent[0].recv(1000).startswith(b"mindtrain") and silent[0].recv(1000) == b""


def test_of_two_launchers_with_one_node_rank_the_first_is_told(meet):
    first, second = meet(0, workers=3), meet(1, workers=3)
    wait_for(lambda: first.meeting.links)
    meet(1, workers=3)
    with pytest.raises(InputError, match="--node_rank: another launcher"):
        second.result(30)


def test_the_key_follows_the_recipe_the_platforms_job_and_the_secret_but_not_where_files_are_mounted(monkeypatch):
    def key(**overrides):
        return job_key(shared_settings(load_recipe("quickstart", overrides)))

    for name in (SECRET_VARIABLE, "MA_VJ_NAME", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    files = "train_dataset.data_loader.data_files"
    plain = key(**{files: "/mnt/a/train.jsonl"})
    assert key(**{files: "/data/train.jsonl", "output_dir": "elsewhere", "profile": True}) == plain
    keys = [plain, key(**{files: "/mnt/a/other.jsonl"}), key(**{files: "/mnt/a/train.jsonl", "seed": 5})]
    monkeypatch.setenv("MA_VJ_NAME", "job-1")
    keys.append(key(**{files: "/mnt/a/train.jsonl"}))
    monkeypatch.setenv(SECRET_VARIABLE, "sesame")
    keys.append(key())
    assert len(set(keys)) == len(keys)
    monkeypatch.setenv(SECRET_VARIABLE, "sesame\r\n")
    assert key(seed=5) == keys[-1]


def two_peers(linked, **changes):
    caller, answerer = linked()
    caller.is_proven = answerer.is_proven = True
    return Peers(plan_of(0, **changes), {1: answerer}), Peers(plan_of(1, **changes), {0: caller})


def test_a_peers_text_is_shown_as_text_and_a_long_one_keeps_its_ends(linked):
    first, second = two_peers(linked)
    own = Ending(1, "Rank 1 \x1b[2J\udcff" + "é" * links.MAX_MESSAGE_BYTES + " KeyError")
    second.job_ending(own, [])
    ending = wait_for(lambda: first.job_ending(Ending(0), []))
    assert ending.message.startswith("Rank 1 \\x1b[2J?é") and ending.message.endswith("é KeyError")
    assert wait_for(lambda: second.job_ending(own, [])).message.startswith("Rank 1 \\x1b[2J")


def test_a_rank_that_timed_out_does_not_get_all_of_the_blame(linked):
    first, second = two_peers(linked, hang_time_out=600)
    late, waiting = Status("Rank 1", "saving step 4", 31, False, 5, False), Status("Rank 0", "", 30, True, 5, False)
    second._reported_at = -100
    second.job_ending(None, [late])
    wait_for(lambda: first.job_ending(None, [waiting]) or first._laggard)
    ending = wait_for(lambda: first.job_ending(Ending(1, "Rank 0 exited with code 1."), []))
    assert ending.message.endswith("Rank 1 may be the cause: it had made no progress for 31 s, while saving step 4.")


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_whose_launcher_is_frozen_is_named(linked, node):
    peers = two_peers(linked, hang_time_out=0.2)[node]
    ending = wait_for(lambda: peers.job_ending(None, []))
    assert ending.code == 1 and ending.message.startswith(f"Node {1 - node} is gone: its launcher has said nothing")


def check_that(code):
    return [sys.executable, "-S", "-c", code]


def test_the_nodes_meet_before_their_checks_end_and_one_refusal_ends_both(monkeypatch):
    monkeypatch.setattr(launcher, "beating", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(launcher, "_watch", lambda *given, watch=launcher._watch: Path("met").touch() or watch(*given))
    port, refusing = free_port(), "import os, sys, time\nwhile not os.path.exists('met'): time.sleep(0.01)\nsys.exit(2)"
    with ThreadPoolExecutor(1) as background:
        second = background.submit(launcher.launch, plan_of(1, port, max_restarts=3), check_that(refusing), print)
        with pytest.raises(InputError, match="The check on node 1 has refused the job"):
            launcher.launch(plan_of(0, port, max_restarts=3), check_that("import time; time.sleep(600)"), print)
        assert second.result(30) == 2 and not Path("logs").exists()


def test_a_stop_on_a_node_whose_check_has_passed_ends_the_others_checks(linked):
    first, second = two_peers(linked)
    second.job_ending(Ending(0), [])
    second.stop()
    with contextlib.closing(Check(first.plan, check_that("import time; time.sleep(600)"))) as check:
        assert launcher._watch(check, first, []).code == 1 and first.is_stopping


def test_a_check_that_hangs_is_named_with_its_stack(capfd):
    check = check_that("import time\ndef read_the_disk(): time.sleep(600)\nprint(flush=True), read_the_disk()")
    with pytest.raises(MindtrainError, match="The check has made no progress"):
        launcher.launch(plan_of(0, workers=1, hang_time_out=3), check, print)
    assert "in read_the_disk" in capfd.readouterr().err
