"""The first `fit` of a new process: with an empty cache of compiled loops, a full one, and none.

The seconds leave out the imports, which all ways share.
"""

import math
import os
import subprocess
import sys
import tempfile
from typing import Any

from baselines import run_baseline
from common import Results, load, make_parser, print_times, seconds_of, spread
from small_graphs import with_many_labels

from pyg_node2grids import Node2GridsClassifier, compiled

WAYS = ('cold cache', 'warm cache', 'plain torch', 'GCN, 200 epochs')


def first_fit(name: str, way: str, root: str) -> float:
    data = with_many_labels(int(name)) if name.isdigit() else load(name, root).data
    if way == 'GCN, 200 epochs':
        return seconds_of(lambda: run_baseline(data, 'cpu', 0, 'GCN', not name.isdigit()))
    options = {}
    if way == 'plain torch':
        compiled.MIN_ELEMENTS = math.inf
        options['backend'] = 'torch'
    classifier = Node2GridsClassifier(seed=0, device='cpu', progress=False, **options)
    return seconds_of(lambda: classifier.fit(data))


def compare(args: Any, name: str) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    for _ in range(args.runs):
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {'NUMBA_CACHE_DIR': cache}
            for way in WAYS:
                command = [sys.executable, __file__, '--root', args.root, '--child', name, way]
                seconds[way].append(float(subprocess.check_output(command, env=env)))
    return {way: spread(values) for way, values in seconds.items()}


def main() -> None:
    parser = make_parser(__doc__, runs=1, datasets=['200', '2000', 'cora'])
    parser.add_argument('--child', nargs=2, help='for the script itself')
    args = parser.parse_args()
    if args.child:
        print(first_fit(*args.child, args.root))
        return
    results = Results(args, 'fresh_process')
    for name in args.datasets:
        print_times(results.get(compare, args, name, dataset=name))


if __name__ == '__main__':
    main()
