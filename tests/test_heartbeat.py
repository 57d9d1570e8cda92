"""The heartbeat speaks while a process is silent, but never within an answer."""

import time

from mindtrain.heartbeat import beating, phase, silenced


def test_no_line_is_printed_while_it_is_silenced_and_lines_come_again_afterwards(monkeypatch, capfd):
    monkeypatch.setenv("MINDTRAIN_HEARTBEAT_SECONDS", "0.1")

    def wait_for(text):
        seen = ""
        for _ in range(6000):
            if text in (seen := seen + capfd.readouterr().out):
                return seen
            time.sleep(0.02)
        raise AssertionError(f"The heartbeat never said {text}.")

    with beating("Rank 0"):
        wait_for("Rank 0 is still starting")
        with silenced(), phase("answering"):
            with silenced():
                time.sleep(0.3)
            time.sleep(0.3)
        with phase("finishing"):
            assert "answering" not in wait_for("Rank 0 is still finishing")
