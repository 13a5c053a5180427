"""The share of the cases in torch's OpInfo database that run whole for want of a rule.

    python benchmarks/missing_rules.py [CASES]

It runs so many cases of each operation, 4 by default, forwards and backwards in dynamic mode, on
inputs that are placed at random. A case runs whole if it gets the warning of a missing rule, or if
it takes the silent fallback, as what reads a value or has a shape that depends on the data does.
The table has the number of cases that each operation is in.
"""

import sys
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def main(count="4"):
    from support import op_db

    torch.set_num_threads(1)
    cases = op_db.run_whole(op_db.OPS, int(count))
    print("| Operation | Cases | Why |\n|---|---|---|")
    for kind, why in enumerate(("no rule", "fallback")):
        for name, times in Counter(n for case in cases for n in sorted(case[kind])).most_common():
            print(f"| {name} | {times} | {why} |")
    whole, warned = sum(map(any, cases)), sum(bool(lacking) for lacking, _ in cases)
    print(
        f"\nOf {len(cases)} cases, {whole} run whole ({whole / len(cases):.1%}), "
        f"and {warned} of those get the warning ({warned / len(cases):.1%} of all)."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
