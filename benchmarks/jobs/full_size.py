"""The stand-in at full size, with the memory of the whole process. A process does one work."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from common import Results, Row, check_input, exactly, make_classifier, make_parser, prepared_run
from stand_in import stand_in
from timing import peak_process_mb, print_times, seconds_of, spread
from torch_geometric.transforms import SIGN


def timed(args: Namespace, works: dict[str, Callable[[], Any]]) -> Row:
    return {name: spread([seconds_of(work, args.device)]) for name, work in works.items()}


def paper(args: Namespace) -> Row:
    data = stand_in(args.scale)
    clf = make_classifier(args.device, preset='paper/amazon2m', **exactly(1))
    works = {
        'select and train an epoch': lambda: clf.fit(data),
        'select and predict all': lambda: clf.predict(data),
        'of fit: checks, statistics and hash': lambda: check_input(data),
    }
    return timed(args, works) | {'peak_process_mb': peak_process_mb()}


def preparation(args: Namespace) -> Row:
    prepared_run(stand_in(min(args.scale, 0.1)), args.device)  # Compiles the loops.
    data = stand_in(args.scale)
    row = timed(args, {'default': lambda: prepared_run(data, args.device)})
    row['peak_process_mb'] = peak_process_mb()
    return row | timed(args, {'SIGN(3)': lambda: SIGN(3)(data)})


WORKS = {'paper': paper, 'preparation': preparation}


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('work', choices=WORKS)
    parser.add_argument('--scale', type=float, default=1.0, help="of Amazon2M's size")
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'full_size')
    print_times(results.get(WORKS[args.work], args, work=args.work, scale=args.scale))
