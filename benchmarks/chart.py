"""Draws the speed chart of the docs from the result files."""

from common import IMAGES, Results, make_parser
from matplotlib import pyplot

# Label, file, row, our entry, the peer's entry, target.
BARS = (
    ('Selection / SIGN(3)', 'selection', {'work': 'peers'}, 'numba', 'SIGN(3)', 8),
    (
        'Selection / Python loop',
        'selection',
        {'work': 'peers'},
        'numba',
        'Python loop, scaled',
        100,
    ),
    (
        '100 new edges / selecting again',
        'selection',
        {'work': 'update'},
        'add 100 edges, ends by degree',
        'select again',
        10,
    ),
    (
        'Batches / one Data a node',
        'small_graphs',
        {'work': 'batching'},
        'GridDataset, dense',
        'one Data a node',
        25,
    ),
    (
        'Cora inference / Conv1d',
        'small_graphs',
        {'work': 'inference'},
        'table',
        'Conv1d on dense grids',
        10,
    ),
    *(
        (
            f'fit / GCN, {name}',
            'small_graphs',
            {'work': f'fit {name.lower()}'},
            'fit, consistency=0',
            'GCN, 200 epochs',
            1,
        )
        for name in ('Cora', 'CiteSeer', 'PubMed')
    ),
    ('fit / GCN, 0.1M simulated nodes', 'simulated', {'nodes': 100_000}, 'Node2Grids', 'GCN', 15),
    ('fit / GCN, 1M simulated nodes', 'simulated', {'nodes': 1_000_000}, 'Node2Grids', 'GCN', 100),
    ('Training / sampled GraphSAGE', 'throughput', {}, 'Node2Grids, default', 'GraphSAGE', 100),
    ('Training / MLP on SIGN', 'throughput', {}, 'Node2Grids, default', 'SIGN(3) and an MLP', None),
)


def main() -> None:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('--image', default=IMAGES / 'speed.png')
    args = parser.parse_args()
    figure, ax = pyplot.subplots(figsize=(8, 4.4), layout='constrained')
    for i, (_, name, key, ours, peer, target) in enumerate(BARS):
        row = Results(args, name).where(**key)[0]
        ratio = row[peer]['median'] / row[ours]['median']
        ax.barh(i, ratio - 1, left=1, color='#0072b2' if ratio >= (target or 1) else '#e69f00')
        ax.text(
            max(ratio, target or 1) * 1.1,
            i,
            f'{ratio:,.{int(ratio < 100)}f}x',
            va='center',
            fontsize=9,
        )
        if target:
            (mark,) = ax.plot(target, i, '|', color='black', markersize=16, markeredgewidth=2)
    ax.set_yticks(range(len(BARS)), [bar[0] for bar in BARS])
    ax.set(xscale='log', xlim=(0.5, 3000), xlabel='times as fast as the peer, on two CPU cores')
    ax.invert_yaxis()
    ax.legend([mark], ['target'], loc='center right', frameon=False)
    figure.savefig(args.image, dpi=110)


if __name__ == '__main__':
    main()
