"""Time trt-allreduce beside other libraries on one GPU, and write the results into the docs.

measure PROGRAMS RESULTS [SUITE...]  needs only a GPU, Python and the programs of `make bench`
show RESULTS...                      prints the tables of whatever was measured
report RESULTS...                    rewrites the README's figures, docs/performance.md's tables
                                     and its plot, from all suites
"""

import argparse
from pathlib import Path

import jobs
import measure
import report
from results import Results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure")
    measuring.add_argument("programs", type=Path)
    measuring.add_argument("results", type=Path)
    measuring.add_argument("suites", nargs="*", help=f"of {', '.join(measure.SUITES)}; else all")
    measuring.add_argument("--ranks", nargs="+", type=int, choices=jobs.RANKS, default=jobs.RANKS)
    measuring.add_argument(
        "--smoke", action="store_true", help="a few calls of every contender, at two sizes"
    )
    for name in "show", "report":
        commands.add_parser(name).add_argument("results", type=Path, nargs="+")
    args = parser.parse_args()
    if args.command == "measure":
        if unknown := set(args.suites) - set(measure.SUITES):
            measuring.error(f"no such suite: {', '.join(unknown)}")
        suites = [suite for suite in measure.SUITES if suite in args.suites or not args.suites]
        measure.run(args.programs.resolve(), args.results, suites, args.ranks, args.smoke)
    elif args.command == "show":
        report.show(Results(args.results))
    else:
        report.run(Results(args.results), Path(__file__).parent.parent)


if __name__ == "__main__":
    main()
