"""Training a study's free cells, several at a time, in processes that outlive a cell."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import filelock
import torch

from llama_small.ablation.grid import Cell
from llama_small.ablation.study import Study
from llama_small.ablation.worker import CLEAN_EXIT_CODES, JOB_VARIABLE, Job
from llama_small.comparison.labels import label
from llama_small.comparison.trials import is_settled, read_trial
from llama_small.config.grid_settings import GridSettings
from llama_small.console import Progress, say
from llama_small.errors import UserError
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.execution.memory import USABLE_SHARE, choose_micro_batch, free_memory, memory_needed
from llama_small.file_names import METRICS_FILE
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.run.metrics import read_events
from llama_small.training.signals import StoppedError, StopRequests

# A step with less work than this takes a GPU less time than it takes Python to launch.
SMALL_STEP_FLOP = 5e11
SMALL_CELLS_PER_GPU = 4


@dataclass(frozen=True)
class Machine:
    jobs: int
    processes: int  # in each job
    gpus: list[str]

    def environment(self, job: int) -> dict[str, str]:
        values = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (self.jobs * self.processes)))}
        if self.gpus:
            ranks = range(job * self.processes, (job + 1) * self.processes)
            values["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[rank % len(self.gpus)] for rank in ranks)
        return os.environ | values


def share_machine(settings: GridSettings, cells: list[Cell], is_timed: bool) -> Machine:
    """Separate cells use cores better than one cell's threads do. A timed cell has its device to itself."""
    device = torch.device(choose_device(cells[0].experiment.settings.execution.device))
    processes = settings.nproc_per_node
    cores = torch.get_num_threads()
    gpus = []
    most = 1
    if device.type == "cpu" and not is_timed:
        most = cores
        if processes == 1:
            most = min(cores, _how_many_fit(cells, device, free_memory(device)))
    elif device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
        most = len(gpus)
        are_small = all(cell.flop < SMALL_STEP_FLOP * cell.experiment.plan.steps for cell in cells)
        if are_small and processes == 1 and not is_timed:
            fitting = _how_many_fit(cells, device, free_memory(device) / 2)
            most *= max(1, min(SMALL_CELLS_PER_GPU, fitting, cores // len(gpus)))
    return Machine(min(len(cells), settings.jobs or max(1, most // processes)), processes, gpus)


def _how_many_fit(cells: list[Cell], device: torch.device, memory: float) -> int:
    execution = cells[0].experiment.settings.execution
    hardware = prepare_hardware(replace(execution, compile=False), device)
    largest = 1.0
    for plan in {replace(cell.experiment.plan, seed=0) for cell in cells}:
        with suppress(UserError):  # That cell fails by itself, and says why.
            micro_batch_size = choose_micro_batch(plan, execution, hardware, Layout(World(device)))
            largest = max(largest, memory_needed(plan, execution, hardware, 1, micro_batch_size))
    return int(USABLE_SHARE * memory / largest)


class _Claimed(NamedTuple):
    name: str
    claim: filelock.BaseFileLock
    worker: "_Worker"


class Runner:
    def __init__(self, study: Study, machine: Machine) -> None:
        self._study = study
        self._workers = [_Worker(machine.environment(job), machine.processes) for job in range(machine.jobs)]

    def train(self, cells: dict[str, Cell]) -> None:
        """Cells that another command holds are left to it."""
        study = self._study
        idle = list(self._workers)
        running: dict[Future[int], _Claimed] = {}
        free = _claim_in_turn(study, sorted(cells, key=lambda name: _turn(cells[name])))
        steps = {name: _steps_done(study, name) for name in cells}
        total = sum(cell.experiment.plan.steps for cell in cells.values())
        with (
            ThreadPoolExecutor(len(self._workers)) as threads,
            StopRequests(World(torch.device("cpu"))) as stop,
            closing(Progress("step", total, "step", start=sum(steps.values()))) as progress,
        ):
            try:
                while not stop.received:
                    for name, claim in islice(free, len(idle)):
                        worker = idle.pop()
                        training = threads.submit(worker.train, _job(study, name, cells[name]))
                        running[training] = _Claimed(name, claim, worker)
                    if not running:
                        return
                    ended = wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done
                    for name, _, _ in running.values():
                        advance = max(0, _steps_done(study, name) - steps[name])
                        steps[name] += advance
                        progress.advance(advance)
                    if stop.received:
                        break
                    for training in ended:
                        name, claim, worker = running.pop(training)
                        say(_conclude(study, name, cells[name], training.result()))
                        claim.release()
                        idle.append(worker)
            finally:
                for claimed in running.values():  # It saves its last step.
                    claimed.worker.stop()
                wait(running)
                for claimed in running.values():
                    claimed.claim.release()
        raise StoppedError(stop.received).at(f"in {study.path}")

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _turn(cell: Cell) -> tuple[int, str, float]:
    """Seed by seed, so that a stopped grid can be compared. Another variant costs a new process.

    The longest go first, so that the jobs end together.
    """
    return cell.seed, cell.experiment.plan.variant, -cell.flop


def _claim_in_turn(study: Study, names: Iterable[str]) -> Iterator[tuple[str, filelock.BaseFileLock]]:
    for name in names:
        claim = study.claim(name)
        if claim and is_settled(study.folder(name)):
            claim.release()
        elif claim:
            study.failure(name).unlink(missing_ok=True)
            yield name, claim


def _job(study: Study, name: str, cell: Cell) -> Job:
    return Job(
        settings=cell.experiment.settings.flat() | {"out": str(study.folder(name))},
        planned=cell.experiment.config,
        log=str(study.log(name)),
        failure=str(study.failure(name)),
    )


def _steps_done(study: Study, name: str) -> int:
    return max((event["step"] for event in read_events(study.folder(name) / METRICS_FILE, 1024)), default=0)


def _conclude(study: Study, name: str, cell: Cell, exit_code: int) -> str:
    trial = read_trial(study.folder(name))
    title = f"{label(cell.points[0])}, seed {cell.seed}"
    if trial.status == "finished":
        return f"{title}: {trial.summary['best_val_loss']:.4f} in {trial.summary['seconds']:.0f} s"
    if trial.status == "diverged":
        return f"{title}: diverged"
    failure = study.failure(name)
    if not failure.exists():
        failure.write_text(f"its process ended with code {exit_code}", "utf-8")
    return f"{title}: failed, {failure.read_text('utf-8')} (see {study.log(name)})"


class _Worker:
    def __init__(self, environment: dict[str, str], processes: int) -> None:
        self._environment = environment
        self._processes = processes
        self._process: subprocess.Popen[str] | None = None
        self._variant = "none"
        self._is_stopped = False

    def train(self, job: Job) -> int:
        """The exit code that the cell's own command would have."""
        worker = ["-m", "llama_small.ablation.worker"]
        variant = job["settings"]["variant"]
        with open(job["log"], "ab") as log:
            if self._processes > 1:
                torchrun = [
                    "-m",
                    "torch.distributed.run",
                    "--standalone",
                    f"--nproc-per-node={self._processes}",
                ]
                job_variable = {JOB_VARIABLE: json.dumps(job)}
                return self._start([*torchrun, *worker], job_variable, stdout=log, stderr=log).wait()
            # A variant may have patched a class, and that must not reach a cell without it.
            if self._process and (self._process.poll() is not None or self._variant not in ("none", variant)):
                self.close()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = self._process or self._start(worker, {}, stderr=log, **pipes)
        self._variant = variant
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):  # It has ended, or has just been stopped.
            print(json.dumps(job), file=process.stdin, flush=True)
        reply = process.stdout.readline()
        if not reply or int(reply) not in CLEAN_EXIT_CODES:
            self.close()
        return int(reply or process.returncode)

    def stop(self) -> None:
        self._is_stopped = True
        self._ask_to_leave()

    def close(self) -> None:
        self._ask_to_leave()
        if process := self._process:
            process.wait()
            if process.stdout:
                process.stdout.close()
        self._process = None

    def _ask_to_leave(self) -> None:
        """By ending its input where it has one: on Windows, `terminate` leaves no time to save."""
        if process := self._process:
            with suppress(OSError):
                process.stdin.close() if process.stdin else process.terminate()

    def _start(
        self, arguments: list[str], variables: dict[str, str], **streams: Any
    ) -> "subprocess.Popen[str]":
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, env=self._environment | variables, text=True, **streams)
        self._process = process
        if self._is_stopped:
            self._ask_to_leave()
        return process
