"""Races fleettune against other tuners on simulated GPUs. It needs Optuna and a C compiler.

python -m benchmarks.arena                                  # the fixed scenarios, 2 seeds
python -m benchmarks.arena --fresh SEED --seeds 10 --ablate 3
"""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from .match import ABLATIONS, TUNERS, Match, play
from .report import report
from .scenarios import FIXED, fresh
from .truth import truth_of


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fresh", type=int, metavar="SEED", help="draw twelve scenarios from this seed")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--tuners", nargs="*", choices=[*TUNERS, *ABLATIONS], default=list(TUNERS))
    parser.add_argument(
        "--ablate", type=int, default=0, metavar="SEEDS", help="also leave out each technique"
    )
    parser.add_argument("--only", default="", help="scenarios whose name has this in it")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--keep", type=Path, help="a file of results: new ones are added, and none is run again"
    )
    options = parser.parse_args()
    scenarios = [
        each
        for each in (FIXED if options.fresh is None else fresh(options.fresh))
        if options.only in each.name
    ]
    if not scenarios:
        parser.error(f"no scenario has '{options.only}' in its name")
    seeds = dict.fromkeys(options.tuners, options.seeds) | dict.fromkeys(
        ABLATIONS if options.ablate else (), options.ablate
    )
    lines = options.keep.read_text().splitlines() if options.keep and options.keep.exists() else []
    known = {
        (each.scenario, each.tuner, each.seed): each for each in (Match(**json.loads(line)) for line in lines)
    }
    wanted = [
        (scenario, name, seed)
        for seed in range(max(seeds.values(), default=0))
        for scenario in scenarios
        for name in seeds
        if seed < seeds[name]
    ]
    due = [
        (scenario, name, seed) for scenario, name, seed in wanted if (scenario.name, name, seed) not in known
    ]
    with ProcessPoolExecutor(options.jobs) as pool:
        list(pool.map(truth_of, scenarios))
        for number, match in enumerate(pool.map(play, *zip(*due, strict=True)) if due else (), 1):
            known[match.scenario, match.tuner, match.seed] = match
            print(f"{number} of {len(due)}: {match.tuner} on {match.scenario}", file=sys.stderr)
            if options.keep:
                with options.keep.open("a") as file:
                    print(json.dumps(asdict(match)), file=file)
    print(report(scenarios, (known[scenario.name, name, seed] for scenario, name, seed in wanted)))


if __name__ == "__main__":
    main()
