"""Table IV: micro-F1 on PPI, with and without attention. A stopped run resumes mid-way."""

from pathlib import Path
from typing import Any

from common import Results, load, make_parser, mean_std, print_table, recipes_of, run_classifier

METHODS = {
    'paper': {'preset': 'paper/ppi'},
    'paper-no-attention': {'preset': 'paper/ppi', 'heads': 0},
    'tuned': {'preset': 'tuned/ppi'},
    'default': {'preset': 'default'},
}


def run(args: Any, method: str, seed: int) -> dict[str, Any]:
    checkpoint = Path(args.root, 'checkpoints', f'ppi-{method}-{seed}.pt')
    row = run_classifier(load('ppi', args.root), args.device, seed, METHODS[method], checkpoint)
    checkpoint.unlink()
    del row['seconds']  # A resumed run has only part of its time.
    return row


def main() -> None:
    parser = make_parser(__doc__, runs=3)
    parser.add_argument('--methods', nargs='+', default=list(METHODS), choices=METHODS)
    args = parser.parse_args()
    results, table = Results(args, 'ppi'), []
    for method in args.methods:
        key = {'method': method, 'settings': recipes_of(**METHODS[method])}
        rows = [results.get(run, args, method, s, **key, seed=s) for s in range(args.runs)]
        table.append([method, *(mean_std(r[key] for r in rows) for key in ('val', 'test'))])
    print_table([f'{args.runs} seeds', 'validation', 'test'], table)


if __name__ == '__main__':
    main()
