"""Whether a scientist gets the right answer: python tests/benchmarks/science.py [CHECK ...]

Needs the real data in KPNN2_PYG_DATA, and compares with gseapy and decoupler if they are
installed. The seed is fresh unless given. Exits with 1 if a target is missed.
"""

import argparse
import secrets
import sys
import time

import biology
import calibration
import numpy as np
import prediction
import ranking
from joblib import Parallel, delayed
from methods import PEERS

CHECKS = {
    check.__name__: check
    for module in (ranking, biology, calibration, prediction)
    for check in module.CHECKS
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="without the other methods")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"there is no check {', '.join(sorted(unknown))}")

    def run(trial, cases, random):
        streams = random.spawn(len(cases))
        return Parallel(arguments.jobs)(map(delayed(trial), cases, streams))

    print(f"Seed {arguments.seed}", flush=True)
    missed, peers = False, [] if arguments.alone else PEERS
    for number, (name, check) in enumerate(CHECKS.items()):
        if name in arguments.checks or not arguments.checks:
            print(name, flush=True)
            began = time.perf_counter()
            for met, text in check(np.random.default_rng([arguments.seed, number]), peers, run):
                print(f"  {'met ' if met else 'MISS'} {text}", flush=True)
                missed |= not met
            print(f"  ({time.perf_counter() - began:.0f} s)", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
