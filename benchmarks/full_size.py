"""The stand-in at full size, with the memory of the whole process. Run one job a process."""

import resource
from typing import Any

from common import Results, make_parser, prepared_run, print_times, seconds_of, spread
from stand_in import stand_in
from torch_geometric.transforms import SIGN

from pyg_node2grids import Node2GridsClassifier
from pyg_node2grids.features import as_features
from pyg_node2grids.features.scaling import column_statistics, digest
from pyg_node2grids.graph.masks import read_split
from pyg_node2grids.tasks import classification


def peak() -> dict[str, int]:
    return {
        'peak_process_mb': round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    }


def timed(args: Any, works: dict[str, Any]) -> dict[str, Any]:
    return {name: spread([seconds_of(work, args.device)]) for name, work in works.items()}


def paper(args: Any) -> dict[str, Any]:
    data = stand_in(args.scale)
    clf = Node2GridsClassifier('paper/amazon2m', seed=0, device=args.device, epochs=1)
    works = {
        'select and train an epoch': lambda: clf.fit(data),
        'select and predict all': lambda: clf.predict(data),
        'of fit: checks, statistics and hash': lambda: (
            read_split(data, None, 0, classification),
            column_statistics(as_features(data.x)),
            digest(as_features(data.x)),
        ),
    }
    return timed(args, works) | peak()


def preparation(args: Any) -> dict[str, Any]:
    prepared_run(stand_in(min(args.scale, 0.1)), args.device, 'default')  # Compiles the loops.
    data = stand_in(args.scale)
    ours = timed(args, {'default': lambda: prepared_run(data, args.device, 'default')}) | peak()
    return ours | timed(args, {'SIGN(3)': lambda: SIGN(3)(data)})


def main() -> None:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('job', choices=['paper', 'preparation'])
    parser.add_argument('--scale', type=float, default=1.0, help="of Amazon2M's size")
    args = parser.parse_args()
    job = {'paper': paper, 'preparation': preparation}[args.job]
    print_times(Results(args, 'full_size').get(job, args, work=args.job, scale=args.scale))


if __name__ == '__main__':
    main()
