"""Calls every ATen op on Keel tensors, in child processes, with arguments made from its schema. No call may crash."""

import argparse
import functools
import json
import math
import os
import random
import sys
import tempfile
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

os.environ.setdefault("KEEL_CHECKED", "1")  # so that a kernel that reaches outside a tensor says so
os.environ.setdefault("KEEL_AUTOTUNE", "0")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

import torch_keel  # noqa: F401
from tools.aten import calls, fillings, reference
from tools.aten.modes import MODES
from tools.aten.verdicts import STATUSES, verdicts
from tools.sweep import workers

# Those of PyTorch's own C++ ops that compute. The others talk to other processes, or serve a compiler.
_NAMESPACES = ("aten", "quantized", "_quantized", "onednn", "mkldnn", "mkl", "sparse", "inductor")


def _options():
    parser = argparse.ArgumentParser(prog="python -m tools.aten", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", default=["*"], help="names or patterns, such as add.Tensor, 'fft_*' or 'quantized::*'")
    add("-m", "--modes", nargs="+", default=list(MODES), choices=list(MODES))
    add("-n", "--fillings", type=int, default=3, help="how many that the CPU takes to look for, for each op")
    add("-j", "--workers", type=int, default=1)
    add("--seed", type=int, default=0)
    add("--slice", type=int, metavar="N", help="only N ops, drawn with the seed")
    add("--patience", type=float, default=180, help="seconds after which a case counts as a crash")
    add("--results", type=Path, help="write a line of JSON here for each op and mode")
    add("--resume", action="store_true", help="keep the cases that are in the results file")
    add("--keep", type=Path, metavar="FOLDER", help="keep the CPU's trials here, for later runs with the same options")
    add("--show", nargs="+", default=STATUSES[:1], choices=STATUSES, help="list the cases with these verdicts")
    add("-v", "--verbose", action="store_true", help="print each call before it is made")
    return parser.parse_args()


def _names(options):
    def is_wanted(name):
        short = name.removeprefix("aten::")
        matches = any(fnmatchcase(x, pattern) for pattern in options.ops for x in (short, short.partition(".")[0]))
        return matches and name.partition("::")[0] in _NAMESPACES and fillings.can_fill(calls.find(name))

    names = sorted(filter(is_wanted, torch._C._dispatch_get_all_op_names()))
    return random.Random(options.seed).sample(names, min(options.slice, len(names))) if options.slice else names


def _prepare(options, folder, name):
    """Writes an op's trials to a file. This comes first: once a process has run backward, its children cannot."""
    os.chdir(folder)  # some ops write a file
    reference.write_trials(folder / name, calls.find(name), options.modes, options.fillings, options.seed)
    return "ok", ""


def _check(options, folder, name, mode):
    os.chdir(folder)
    op, trials = calls.find(name), torch.load(folder / name, weights_only=False).get(mode, ())
    found = list(verdicts(op, trials, options.verbose))
    worst = min((status for status, _ in found), key=STATUSES.index, default="skipped")
    return worst, {"calls": len(found), "details": [f"{status}: {detail}" for status, detail in found if detail]}


def main():
    options = _options()
    warnings.simplefilter("ignore")
    names, rows = _names(options), {}
    if not names:
        sys.exit(f"aten: no op matches {' '.join(options.ops)}")
    if options.resume and options.results and options.results.exists():
        kept = [json.loads(line) for line in options.results.read_text().splitlines() if line.endswith("}")]
        rows = {(row["op"], row["mode"]): row for row in kept}
    jobs = [job for name in names if (job := [(name, mode) for mode in options.modes if (name, mode) not in rows])]
    with tempfile.TemporaryDirectory() as temporary, open(options.results or os.devnull, "w", buffering=1) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows.values())
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)

        def run(step, jobs):
            return workers.run(
                functools.partial(step, options, folder), jobs, options.workers, math.inf, options.patience
            )

        for case, status, detail, _ in run(_prepare, [[(n,)] for (n, _), *_ in jobs if not (folder / n).exists()]):
            if status != "ok":
                sys.exit(f"aten: could not make the trials of {case[0]}: {detail}")
        for case, status, detail, spent in run(_check, jobs):
            detail = detail if isinstance(detail, dict) else {"calls": 1, "details": [f"crash: {detail}"]}
            rows[case] = {"op": case[0], "mode": case[1], "status": status, "seconds": round(spent, 2)} | detail
            file.write(json.dumps(rows[case]) + "\n")
    results = [rows[name, mode] for name in names for mode in options.modes]
    for row in results:
        for detail in row["details"]:
            if detail.partition(":")[0] in options.show:
                print(f"{row['op']} [{row['mode']}] {detail}")
    counts = Counter(row["status"] for row in results)
    filled = sum(row["mode"] == "plain" and row["calls"] > 0 for row in results)
    print(f"{len(names)} ops, {filled} with arguments that the CPU takes, {sum(row['calls'] for row in results)} calls")
    print(", ".join(f"{counts[status]} {status}" for status in STATUSES))
    return 1 if counts["crash"] else 0


if __name__ == "__main__":
    sys.exit(main())
