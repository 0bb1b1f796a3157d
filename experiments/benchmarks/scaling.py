"""Speed and memory over several processes, on a CPU."""

from timing import CommandError, report, torchrun
from workloads import Workload

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
BRIEF = {"recipe": "llama", "log_every": 1, "val_bytes": 1024}


def data_parallel_speed(workload: Workload) -> None:
    print(f"Data parallel, {workload}, batch 128")
    rates = []
    for ranks in (1, 2):
        rates.append(
            workload.ours(torchrun(ranks), ONE_THREAD, max_steps=4, compile=True, **BRIEF).tokens_per_second
        )
        report(f"{ranks} x one thread", f"{rates[-1]:,.0f} tokens/s")
    report("ratio", f"{rates[1] / rates[0]:.2f}x")


def memory_per_rank(workload: Workload) -> None:
    print(f"Peak memory of the largest rank, {workload}, two ranks, one eager step of two rows and a save")
    layouts = {"data parallel": {}, "--fsdp": {"fsdp": True}, "--tensor-parallel 2": {"tensor_parallel": 2}}
    for label, layout in layouts.items():
        run = workload.ours(torchrun(2), max_steps=1, batch_size=2, no_compile=True, **BRIEF, **layout)
        report(label, f"{run.peak_bytes / 1e9:.2f} GB")


def largest_preset(workload: Workload) -> None:
    print("The 1b preset on one process, two steps of one row and a save")
    try:
        run = workload.ours(preset="1b", max_steps=2, batch_size=1, **BRIEF)
    except CommandError as error:
        report("--recipe llama", str(error).splitlines()[-1])
    else:
        report("--recipe llama", f"{run.peak_bytes / 1e9:.1f} GB, {run.tokens_per_second:.0f} tokens/s")
