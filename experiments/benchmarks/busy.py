"""Speed alone and beside one busy process, by how OpenMP's threads wait. Run it on a quiet machine."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from llama_small.process import WAITING_VARIABLES

POLICIES = {
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
    "llama_small's": {},
    "never spinning": {"OMP_WAIT_POLICY": "PASSIVE"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=2.5, help="for each of a policy's ten figures")
parser.add_argument("--spins", nargs="+", default=[], help="further values of GOMP_SPINCOUNT to try")
parser.add_argument("--compile", action="store_true")
flags = parser.parse_args()

job = json.dumps({"seconds": flags.seconds, "compile": flags.compile})
command = [sys.executable, str(Path(__file__).with_name("device_cases.py")), "beside_a_busy_process", job]
clean = {name: value for name, value in os.environ.items() if name not in WAITING_VARIABLES}
for policy, variables in (POLICIES | {f"{n} spins": {"GOMP_SPINCOUNT": n} for n in flags.spins}).items():
    output = subprocess.run(command, env=clean | variables, stdout=subprocess.PIPE, check=True).stdout
    print(f"{policy:<22}{'tokens/s alone':>16}{'beside':>10}{'share':>8}")
    for work, (alone, beside) in json.loads(output).items():
        print(f"  {work:<20}{alone:>16,.1f}{beside:>10,.1f}{beside / alone:>8.0%}", flush=True)
