"""llama_small and its peers, side by side. Run it with nothing else running: python experiments/benchmarks"""

import argparse
from pathlib import Path

from budget import extension, time_budget
from grid import grid
from loader import loader
from repeated import repeated
from scaling import data_parallel_speed, largest_preset, memory_per_rank
from tasks import tasks
from throughput import throughput
from time_to_loss import PEERS, RACES, SHORT_RACE, Race, time_to_loss
from tuning import fine_tuning
from using import generation, scoring
from workloads import HUB_MODEL, WORKLOADS, Workload, machine


def race_of(workload: Workload, flags: argparse.Namespace) -> Race:
    given = {
        "peer_tokens": flags.peer_tokens,
        "batch_sizes": flags.peer_batch,
        "learning_rates": flags.peer_lr,
    }
    return RACES.get(workload.name, SHORT_RACE)._replace(**{name: one for name, one in given.items() if one})


SUITES = {
    "throughput": lambda workload, flags: throughput(workload, flags.batch_size, flags.peer_tokens_per_pass),
    "time-to-loss": lambda workload, flags: time_to_loss(
        workload, race_of(workload, flags), flags.peer, flags.seeds, flags.cold, flags.plot
    ),
    "repeated": lambda workload, flags: repeated(workload.data),
    "time": lambda workload, flags: time_budget(workload, flags.minutes, flags.by_hand, flags.against_tiny),
    "extend": lambda workload, flags: extension(workload, flags.tokens),
    "data-parallel": lambda workload, flags: data_parallel_speed(workload),
    "memory": lambda workload, flags: memory_per_rank(workload),
    "1b": lambda workload, flags: largest_preset(workload),
    "loader": lambda workload, flags: loader(workload, flags.megabytes),
    "ablate": lambda workload, flags: grid(),
    "generate": lambda workload, flags: generation(workload),
    "evaluate": lambda workload, flags: scoring(workload),
    "tasks": lambda workload, flags: tasks(flags.model, {"pairs": flags.pairs, "choice": flags.choice}),
    "finetune": lambda workload, flags: fine_tuning(flags.examples, flags.peer_rows),
}

parser = argparse.ArgumentParser("python experiments/benchmarks", description=__doc__)
parser.add_argument("--suite", nargs="+", choices=SUITES, default=["throughput", "time-to-loss"])
parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["reference"])
parser.add_argument("--data", nargs="+", default=[], help="default: the built-in corpus")
parser.add_argument("--val-data", nargs="+", default=[])
parser.add_argument("--tokenizer", help="of 32,000 pieces, for reference and base (default: trained)")
parser.add_argument("--batch-size", type=int, help="throughput: rows in a step")
parser.add_argument(
    "--peer-tokens-per-pass", nargs="+", type=int, default=[], help="throughput: sizes to try"
)
parser.add_argument("--peer-tokens", type=int, help="time-to-loss: the peer's budget")
parser.add_argument("--peer", choices=PEERS, default="trainer", help="time-to-loss: whom to race")
parser.add_argument("--muon", dest="peer", action="store_const", const="muon", help="the same as --peer muon")
parser.add_argument("--peer-batch", nargs="+", type=int, help="time-to-loss: batch sizes to try")
parser.add_argument("--peer-lr", nargs="+", type=float, help="time-to-loss: AdamW's learning rates to try")
parser.add_argument("--seeds", type=int, default=1, help="time-to-loss: our runs of each length")
parser.add_argument("--cold", action="store_true", help="time-to-loss: also run with empty caches")
parser.add_argument("--plot", type=Path, help="time-to-loss: also draw loss against seconds, into this file")
parser.add_argument("--minutes", nargs="+", type=float, default=[1, 5, 20], help="time: the budgets")
parser.add_argument("--by-hand", nargs="+", default=[], metavar="WIDTH:VOCABULARY", help="time: other shapes")
parser.add_argument("--against-tiny", action="store_true", help="time: also `tiny`, for twice as long")
parser.add_argument("--tokens", type=int, default=2_000_000, help="extend: the first run's length")
parser.add_argument("--megabytes", nargs="+", type=int, default=[60, 600], help="loader: corpus sizes")
parser.add_argument("--model", default=HUB_MODEL, help="tasks: the model to score")
parser.add_argument("--pairs", type=Path, help="tasks: a file of BLiMP")
parser.add_argument("--choice", type=Path, help="tasks: questions with a query, choices and the gold one")
parser.add_argument("--examples", help="finetune: a file of instructions")
parser.add_argument("--peer-rows", nargs="+", type=int, default=[1, 2, 4], help="finetune: sizes to try")
flags = parser.parse_args()

print(f"{machine()['name']}: {machine()['flops'] / 1e9:,.0f} GFLOP/s on a large matrix product")
for name in flags.workload:
    for suite in flags.suite:
        SUITES[suite](Workload(name, flags.data, flags.val_data, flags.tokenizer), flags)
