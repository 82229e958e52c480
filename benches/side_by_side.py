"""Time trt-allreduce beside other libraries on one GPU, and write the results into the docs.

measure PROGRAMS RESULTS   needs only a GPU, Python and the programs of `make bench`
report RESULTS             rewrites the README's figures, docs/performance.md's tables and its plot
"""

import argparse
from pathlib import Path

import measure
import report


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure")
    measuring.add_argument("programs", type=Path)
    measuring.add_argument("results", type=Path)
    commands.add_parser("report").add_argument("results", type=Path)
    args = parser.parse_args()
    if args.command == "measure":
        measure.run(args.programs, args.results)
    else:
        report.run(args.results, Path(__file__).parent.parent)


if __name__ == "__main__":
    main()
