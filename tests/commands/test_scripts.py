import os
import signal
import subprocess
from pathlib import Path

from llama_small.tokenizer.loading import load_tokenizer
from tests.support import ROOT, environment, events, final_bytes, flags, run, wait_for_step

# One node's worth of Slurm. srun notes its process, as a job step does.
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >scontrol.log; fi',
    "srun": 'echo $$ >step.pid; shift; exec "${@/--nproc-per-node=auto/--local-addr=127.0.0.1}"',
    "scancel": 'kill -s "${1#--signal=}" "$(cat step.pid)"',
}


def test_the_slurm_script_saves_and_requeues_before_its_time_limit(small):
    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        Path(name).chmod(0o755)
    job_id, values = str(os.getpid()), small | {"max_steps": 300, "log_every": 1, "out": "job"}
    job = environment(SLURM_JOB_ID=job_id, SLURM_JOB_NUM_NODES="1", SLURM_JOB_NODELIST="here")
    with subprocess.Popen([ROOT / "experiments/slurm.sh", *flags(values)], env=job) as script:
        wait_for_step("job", 3, script)
        script.send_signal(signal.SIGUSR1)
    assert Path("scontrol.log").read_text() == f"requeue {job_id}\n"
    assert Path(f"job/checkpoints/step-{events('job', 'loss')[-1]['step']}").is_dir()
    assert final_bytes(run(values).folder) == final_bytes(run(values, out="unbroken").folder)


def test_the_tokenizer_script_trains_a_model(corpus_file):
    arguments = flags({"data": corpus_file, "vocab_size": 333, "cache_dir": "cache", "out": "mine.model"})
    subprocess.run([ROOT / "tokenizer/train.sh", *arguments], env=environment(), check=True)
    assert load_tokenizer(Path("mine.model")).vocab_size == 333
