"""Time and peak memory at the usual size and at ten times it, each in a new process."""

import resource
from functools import partial

from networks import in_new_process
from timing import main, show, study, timed

NETWORK = {"task": "regression", "model": {"name": "mlp", "hidden": [32]}, "fit": {"epochs": 5}}
CASES = {
    "rows": lambda n: NETWORK | {"data": {"name": "polynomial", "inputs": 20, "size": 200_000 * n}},
    "members": lambda n: NETWORK | {"data": {"name": "polynomial", "size": 2000}, "seeds": 200 * n},
    "rounds": lambda n: {"task": "bandit", "env": "linear", "seeds": 20, "rounds": 50_000 * n},
    "steps": lambda n: {"task": "td", "env": "mountain_car", "agent": "sarsa", "seeds": 20, "steps": 500_000 * n},
}


def measure(name, times):
    study(CASES[name](1))
    return timed(lambda: study(CASES[name](times)))[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def compare(name):
    for times in (1, 10):
        seconds, gigabytes = in_new_process(measure, name, times)
        show(f"{times} times the {name}", seconds, f"{gigabytes:.2f} GB at most")


if __name__ == "__main__":
    cases = {name: partial(compare, name) for name in CASES}
    for name, case in cases.items():
        case.__doc__ = str(CASES[name](1))
    main(cases)
