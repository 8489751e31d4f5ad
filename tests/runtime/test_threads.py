import os
import subprocess
import sys

import torch


def test_an_answer_takes_one_of_torchs_threads_and_leaves_the_callers_setting(
    digits, mnist, monkeypatch
):
    method = type(digits.task.calibrated)
    score = method.score
    seen = []
    monkeypatch.setattr(
        method, "score", lambda *x: seen.append(torch.get_num_threads()) or score(*x)
    )
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        between = [torch.get_num_threads() for _ in digits.predict_many([mnist[0].source] * 2)]
    finally:
        torch.set_num_threads(before)
    assert (seen, between) == ([1], [3, 3])


def test_a_commands_idle_threads_sleep():
    environment = os.environ | {"OMP_DISPLAY_ENV": "verbose"}
    environment.pop("OMP_WAIT_POLICY", None)
    command = [sys.executable, "-m", "demur", "inspect"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "GOMP_SPINCOUNT = '0'" in result.stderr
