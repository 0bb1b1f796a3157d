"""Training a study's free cells, several at a time, in processes that outlive a cell."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import psutil
import torch

from llama_small.ablation.grid import Cell
from llama_small.ablation.study import Study
from llama_small.comparison.labels import label
from llama_small.comparison.trials import is_settled, read_trial
from llama_small.config.grid_settings import GridSettings
from llama_small.config.saved import arguments_of
from llama_small.config.settings import Settings
from llama_small.console import Progress, printable, say
from llama_small.errors import DivergedError, UserError
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.execution.memory import USABLE_SHARE, choose_micro_batch, memory_needed
from llama_small.file_names import METRICS_FILE
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.run.metrics import read_events
from llama_small.training.signals import StoppedError, StopRequests

ATTEMPT = "=== attempt\n"


@dataclass(frozen=True)
class Machine:
    jobs: int
    processes: int  # in each job
    gpus: list[str]
    flops_per_job: float

    def environment(self, job: int) -> dict[str, str]:
        values = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (self.jobs * self.processes)))}
        if self.gpus:
            mine = [
                self.gpus[(job * self.processes + rank) % len(self.gpus)] for rank in range(self.processes)
            ]
            values["CUDA_VISIBLE_DEVICES"] = ",".join(mine)
        return os.environ | values


def share_machine(settings: GridSettings, cells: list[Cell]) -> Machine:
    """Separate cells use cores better than one cell's threads do."""
    execution, processes = cells[0].experiment.settings.execution, settings.nproc_per_node
    device = torch.device(choose_device(execution.device))
    hardware, gpus = prepare_hardware(replace(execution, compile=False), device), []
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    most = len(gpus) or (torch.get_num_threads() if device.type == "cpu" else 1)
    for plan in {cell.experiment.plan for cell in cells} if device.type == "cpu" and processes == 1 else ():
        with suppress(UserError):  # That cell fails by itself, and says why.
            rows = choose_micro_batch(plan, execution, hardware, Layout(World(device)))
            room = USABLE_SHARE * psutil.virtual_memory().available
            most = min(most, int(room / memory_needed(plan, execution, hardware, 1, rows)))
    jobs = min(len(cells), settings.jobs or max(1, most // processes))
    return Machine(jobs, processes, gpus, hardware.peak_flops() * min(processes, max(1, len(gpus)) / jobs))


class _Claimed(NamedTuple):
    name: str
    claim: filelock.BaseFileLock
    worker: "_Worker"


def train_cells(study: Study, cells: dict[str, Cell], machine: Machine) -> None:
    """In the order given. Cells that another command holds are left to it."""
    workers = [_Worker(machine.environment(job), machine.processes) for job in range(machine.jobs)]
    idle, free_cells, running = list(workers), _claim_in_turn(study, cells), dict[Future[int], _Claimed]()
    steps = {name: _steps_done(study, name) for name in cells}
    total = sum(cell.experiment.plan.steps for cell in cells.values())
    with (
        ThreadPoolExecutor(machine.jobs) as threads,
        StopRequests(World(torch.device("cpu"))) as stop,
        closing(Progress("step", total, "step", start=sum(steps.values()))) as progress,
    ):
        try:
            while not stop.received:
                for name, claim in islice(free_cells, len(idle)):
                    worker, settings = idle.pop(), cells[name].experiment.settings
                    training = threads.submit(worker.train, settings, study.folder(name), study.log(name))
                    running[training] = _Claimed(name, claim, worker)
                if not running:
                    return
                ended = wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done
                for name, _, _ in running.values():
                    earlier, steps[name] = steps[name], max(steps[name], _steps_done(study, name))
                    progress.advance(steps[name] - earlier)
                for training in ended if not stop.received else ():
                    name, claim, worker = running.pop(training)
                    say(_conclude(study, name, cells[name], training.result()))
                    claim.release()
                    idle.append(worker)
        finally:
            for worker in workers:  # One that is training saves its last step.
                worker.stop()
            wait(running)
            for claimed in running.values():
                claimed.claim.release()
    raise StoppedError(stop.received).at(f"in {study.path}")


def _claim_in_turn(study: Study, names: Iterable[str]) -> Iterator[tuple[str, filelock.BaseFileLock]]:
    for name in names:
        claim = study.claim(name)
        if claim and is_settled(study.folder(name)):
            claim.release()
        elif claim:
            study.failure(name).unlink(missing_ok=True)
            yield name, claim


def _steps_done(study: Study, name: str) -> int:
    return max((event["step"] for event in read_events(study.folder(name) / METRICS_FILE, 1024)), default=0)


def _conclude(study: Study, name: str, cell: Cell, exit_code: int) -> str:
    trial = read_trial(study.folder(name))
    title = f"{label(cell.points[0])}, seed {cell.experiment.plan.seed}"
    if trial.status == "finished":
        return f"{title}: {trial.summary['best_val_loss']:.4f} in {trial.summary['seconds']:.0f} s"
    if trial.status == "diverged":
        return f"{title}: diverged"
    # The log also holds earlier attempts.
    output = study.log(name).read_text("utf-8", "replace").rpartition(ATTEMPT)[2]
    errors = re.findall(r"^(?:error|stopped|[\w.]*Error): .*", output, re.MULTILINE)
    message = errors[0] if errors else f"its process ended with code {exit_code}"
    study.failure(name).write_text(message, "utf-8")
    return f"{title}: failed, {printable(message)} (see {study.log(name)})"


class _Worker:
    def __init__(self, environment: dict[str, str], processes: int) -> None:
        self._environment, self._processes, self._is_stopped = environment, processes, False
        self._process: subprocess.Popen[str] | None = None

    def train(self, settings: Settings, folder: Path, log: Path) -> int:
        """The exit code that the cell's own command would have."""
        arguments = [*arguments_of(settings.flat() | {"out": None}), f"--out={folder}"]
        with log.open("a") as output:
            print(ATTEMPT, end="", file=output, flush=True)
            if self._processes > 1:
                launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={self._processes}"]
                command = [*launcher, "-m", settings.entry_point, *arguments]
                return self._start(command, stdout=output, stderr=output).wait()
            process = self._process
            if not process or process.poll() is not None:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": output}
                process = self._start(["llama_small.ablation.worker"], **pipes)
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            job = {"settings": settings.flat() | {"out": str(folder)}, "log": str(log)}
            print(json.dumps(job), file=process.stdin, flush=True)
        if (reply := process.stdout.readline()) and int(reply) in (0, DivergedError.exit_code):
            return int(reply)
        process.communicate()  # After any other failure, the next cell gets a new process.
        return int(reply or process.returncode)

    def stop(self) -> None:
        self._is_stopped = True
        if self._process:
            self._process.terminate()

    def _start(self, module_and_arguments: list[str], **streams: Any) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", *module_and_arguments]
        self._process = subprocess.Popen(command, env=self._environment, text=True, **streams)
        if self._is_stopped:
            self._process.terminate()
        return self._process
