import subprocess
import sys

TALKER = "from voicegraft.console import say\nfor _ in range(20_000): say('one whole line')"


def test_the_lines_of_processes_that_share_a_log_stay_whole(tmp_path):
    with (tmp_path / "log").open("a") as log:
        talkers = [subprocess.Popen([sys.executable, "-u", "-c", TALKER], stderr=log) for _ in range(3)]
        assert [talker.wait() for talker in talkers] == [0, 0, 0]
    assert set((tmp_path / "log").read_text().splitlines()) == {"one whole line"}
