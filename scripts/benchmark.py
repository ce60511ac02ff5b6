"""Time recsys beside FBGEMM, TorchRec and plain PyTorch. docs/performance.md gives the method."""

import argparse
import sys
from pathlib import Path

import torch

from bench import chart, report, runner
from bench.workloads import DROP_IN, MAIN, OTHERS


def main() -> None:
    known, contenders = (
        MAIN | DROP_IN | OTHERS,
        ["recsys", "fbgemm", "torchrec", "torchrec-triton", "pytorch"],
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*known, "others"], default=[*MAIN, *DROP_IN])
    parser.add_argument("--cases", nargs="+", choices=list(runner.CASES), default=list(runner.CASES))
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--full-size", action="store_true", help="do not scale the workloads down on a CPU")
    parser.add_argument("--one-thread", action="store_true", help="run backward on the calling thread")
    parser.add_argument("--json", type=Path, help="also write the results, with each kernel's time, here")
    parser.add_argument("--chart", type=Path, help="also draw the GPU times into this picture")
    options = parser.parse_args()
    if options.chart and options.device.type != "cuda":
        parser.error("--chart shows GPU times, so it needs --device cuda")

    torch.autograd.set_multithreading_enabled(not options.one_thread)
    names = [name for given in options.workloads for name in (OTHERS if given == "others" else [given])]
    scaled_down = options.device.type == "cpu" and not options.full_size
    workloads = {name: known[name].capped(20_000, 128) if scaled_down else known[name] for name in names}
    rows = []
    for row in runner.measure(workloads, options.cases, options.contenders, options.device):
        outcome = "absent" if row.absent else f"{row.wall_us:,.0f} µs wall"
        print(row.workload, row.case, row.contender, outcome, file=sys.stderr)
        rows.append(row)
    if scaled_down:
        print("Scaled down to at most 20,000 rows a table and batches of 128.")
    print(report.table(rows))
    if options.json:
        report.write_json(options.json, rows, options.device, scaled_down)
    if options.chart:
        chart.draw(options.chart, rows)


if __name__ == "__main__":
    main()
