"""One `fit` of an epoch on the stand-in at full size, with the memory of the whole process."""

import resource
from typing import Any

from common import Results, make_parser, print_times, seconds_of, spread
from stand_in import stand_in

from pyg_node2grids import Node2GridsClassifier


def measure(args: Any) -> dict[str, Any]:
    data = stand_in(args.scale)
    clf = Node2GridsClassifier('paper/amazon2m', seed=0, device=args.device, epochs=1)
    return {
        'select and train an epoch': spread([seconds_of(lambda: clf.fit(data), args.device)]),
        'select and predict all': spread([seconds_of(lambda: clf.predict(data), args.device)]),
        'peak_process_mb': round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
    }


def main() -> None:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('--scale', type=float, default=1.0, help="of Amazon2M's size")
    args = parser.parse_args()
    results = Results(args, 'full_size')
    for run in range(args.runs):
        print_times(results.get(measure, args, scale=args.scale, run=run))


if __name__ == '__main__':
    main()
