"""Real torchrun commands, with the things that go wrong between processes."""

import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import TORCHRUN, curve, events, flags, run, wait_for_step

MODULE = ["-m", "llama_small.train"]


@pytest.fixture
def values(small):
    return small | {"recipe": "llama", "max_steps": 150, "save_every": 10, "log_every": 1, "out": "spread"}


def test_two_nodes_survive_a_killed_worker_and_end_at_the_unbroken_loss(values):
    unbroken = run(values, out="unbroken")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    options = [
        "--nnodes=2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={endpoint}",
        "--rdzv-id=t",
    ]
    command = [*TORCHRUN, *options, "--local-addr=127.0.0.1", *MODULE, *flags(values)]
    agents = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        wait_for_step("spread", 25, agents[0])
        psutil.Process(agents[1].pid).children()[0].kill()
        assert not Path("spread/summary.json").exists()
        outputs = [agent.communicate(timeout=300)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
    assert "".join(outputs).count("Best validation loss") == 1
    assert curve("spread") == pytest.approx(curve("unbroken"), abs=1e-4)
    assert curve("spread", "val_loss")[-1] == pytest.approx(unbroken.summary["final_val_loss"], abs=1e-4)


def test_an_error_on_the_first_rank_ends_all_and_closes_torchruns_output(values):
    Path("bad.jsonl").write_text("{oops")
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", *MODULE, *flags(values, data="bad.jsonl")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode
    assert sum(line.startswith("error: ") for line in result.stderr.splitlines()) == 1
    assert "bad.jsonl, line 1: broken JSON" in "".join(result.stderr.splitlines()[-4:])


def test_a_worker_whose_torchrun_was_killed_saves_and_ends(values):
    with subprocess.Popen(
        [*TORCHRUN, "--standalone", *MODULE, *flags(values, max_steps=10**6, save_every=None)]
    ) as agent:
        wait_for_step("spread", 2, agent)
        (worker,) = psutil.Process(agent.pid).children()
        agent.kill()
    for _ in range(600):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            break
        psutil.wait_procs([worker], timeout=0.1)
    else:
        worker.kill()
        pytest.fail("the worker went on")
    assert Path(f"spread/checkpoints/step-{events('spread', 'loss')[-1]['step']}").is_dir()
