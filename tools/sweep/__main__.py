"""Compares Keel with the CPU on PyTorch's OpInfo entries, with the CPU fallback off."""

import argparse
import functools
import json
import os
import random
import sys
from fnmatch import fnmatchcase
from pathlib import Path

os.environ["KEEL_FALLBACK"] = "error"
os.environ.setdefault("KEEL_AUTOTUNE", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

from tools.sweep import cases, exceptions, modes, report, samples, workers

DTYPES = ("float32", "float16", "int64", "bool", "bfloat16", "complex64", "float64")


def _options():
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", default=["*"], help="entries, or patterns such as 'fft.*'; 'nn.functional.' may be left out")
    add("--skip", nargs="+", default=[], metavar="PATTERN")
    add("-d", "--dtypes", nargs="+", default=DTYPES)
    add("-m", "--modes", nargs="+", default=modes.USUAL, choices=list(modes.MODES))
    add("-n", "--samples", type=int, default=6, help="the most samples for each case")
    add("-j", "--workers", type=int, default=1)
    add("--seed", type=int, default=0)
    add("--slice", type=int, metavar="N", help="only N pairs of entry and dtype, drawn with the seed")
    add("--shard", default="1/1", metavar="I/N", help="one of N equal parts")
    add("--seconds", type=float, default=float("inf"), help="stop after this long; float32 and forward go first")
    add("--patience", type=float, default=120, help="seconds after which a case counts as a crash")
    add("--results", type=Path, help="write a line of JSON here for each case")
    add("--resume", action="store_true", help="keep the cases that are in the results file")
    add("--retry", action="store_true", help="like --resume, but run the failed cases again")
    add("--checked", action="store_true", help="check every access in every kernel, and poison new memory")
    add("--show", type=int, default=40, help="the most lines for each kind of failure")
    add("--page", type=Path, help="write the page of supported ops here")
    add("--machine", default="a Vulkan device", help="what that page says the run was made on")
    add("-v", "--verbose", action="store_true", help="print tracebacks")
    return parser.parse_args()


def _matches(name, patterns):
    names = {name, samples.entries()[name].name}
    return any(fnmatchcase(n, p) or fnmatchcase(n, f"nn.functional.{p}") for n in names for p in patterns)


def _jobs(options):
    names = [n for n in samples.entries() if _matches(n, options.ops) and not _matches(n, options.skip)]
    pairs = [
        (name, dtype)
        for dtype in options.dtypes
        for name in filter(exceptions.in_scope, names)
        if getattr(torch, dtype) in samples.entries()[name].supported_dtypes("cpu")
    ]
    if options.slice:
        pairs = random.Random(options.seed).sample(pairs, min(options.slice, len(pairs)))
    part, parts = map(int, options.shard.split("/"))
    first, later = [], []
    for name, dtype in pairs[part - 1 :: parts]:
        main = dtype == options.dtypes[0]
        suited = [mode for mode in options.modes if modes.applies(mode, samples.entries()[name])]
        mine = [(name, dtype, mode) for mode in suited if main or mode != "errors"]
        first.append([case for case in mine if main or case[2] == "forward"])
        later.append([case for case in mine if case not in first[-1]])
    return first + later


def main():
    options = _options()
    jobs, rows = _jobs(options), {}
    if not jobs:
        sys.exit(f"sweep: no entry matches {' '.join(options.ops)} in those dtypes")
    if (options.resume or options.retry) and options.results and options.results.exists():
        # A run that was killed may have left half a line.
        kept = [json.loads(line) for line in options.results.read_text().splitlines() if line.endswith("}")]
        rows = {(row["op"], row["dtype"], row["mode"]): row for row in kept}
    wanted = {case for job in jobs for case in job}
    done = {case for case, row in rows.items() if not options.retry or row["status"] in ("ok", "skipped")}
    jobs = [left for job in jobs if (left := [case for case in job if case not in done])]
    check = functools.partial(cases.check, options)
    with open(options.results or os.devnull, "w", buffering=1) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows.values())
        for case, status, detail, spent in workers.run(check, jobs, options.workers, options.seconds, options.patience):
            rows[case] = dict(zip(("op", "dtype", "mode"), case), status=status, detail=detail, seconds=round(spent, 2))
            file.write(json.dumps(rows[case]) + "\n")
    results = [row for case, row in rows.items() if case in wanted]
    print(report.summary(results, options.show))
    if len(results) < len(wanted):
        print(f"{len(wanted) - len(results)} cases were not reached: go on with --resume")
    if options.page:
        options.page.write_text(report.page(results, options.machine))
    return 1 if report.failures(results) else 0


if __name__ == "__main__":
    sys.exit(main())
