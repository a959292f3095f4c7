"""Draws the speed chart of the docs from the result files."""

from common import IMAGES, Results, make_parser
from matplotlib import pyplot

PEERS, UPDATE = {'work': 'peers'}, {'work': 'update'}
# Label, file, row, our entry, the peer's entry. A label names any setting that is not the default.
BARS = (
    ('Selection / SIGN(3)', 'selection', PEERS, 'numba', 'SIGN(3)'),
    (
        '100 new edges / selecting again',
        *('selection', UPDATE, 'add 100 edges, ends by degree', 'select again'),
    ),
    (
        'Batches / one Data a node',
        *('small_graphs', {'work': 'batching'}, 'GridDataset, dense', 'one Data a node'),
    ),
    (
        'Cora inference / Conv1d',
        *('small_graphs', {'work': 'inference'}, 'table', 'Conv1d on dense grids'),
    ),
    *(
        (
            f'fit{note} / GCN, {name}',
            *('small_graphs', {'work': f'fit {name.lower()}'}, preset, 'GCN, 200 epochs'),
        )
        for name, default in (
            ('Cora', 'default'),
            ('CiteSeer', 'default'),
            ('PubMed', 'default/v2'),
        )
        for preset, note in ((default, f' with {default}'), ('default/v1', ' with default/v1'))
    ),
    *(
        (
            f'fit with default/v2 / GCN, {label} nodes',
            'simulated',
            {'nodes': n},
            'default/v2',
            'GCN',
        )
        for label, n in (('0.1M', 100_000), ('1M', 1_000_000))
    ),
    *(
        (f'Training, batch_size=1024 / {label}', 'throughput', {}, 'Node2Grids, default', peer)
        for label, peer in (('GraphSAGE', 'GraphSAGE'), ('SIGN', 'SIGN(3) and an MLP'))
    ),
)


def main() -> None:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('--image', default=IMAGES / 'speed.png')
    args = parser.parse_args()
    figure, ax = pyplot.subplots(figsize=(8, 4.4), layout='constrained')
    for i, (_, name, key, ours, peer) in enumerate(BARS):
        row = Results(args, name).where(**key)[0]
        ratio = row[peer]['median'] / row[ours]['median']
        ax.barh(i, ratio - 1, left=1, color='#0072b2' if ratio >= 1 else '#e69f00')
        ax.text(max(ratio, 1) * 1.1, i, f'{ratio:,.{int(ratio < 100)}f}x', va='center', fontsize=9)
    ax.axvline(1, color='black', linewidth=0.8)
    ax.set_yticks(range(len(BARS)), [bar[0] for bar in BARS])
    ax.set(xscale='log', xlim=(0.2, 1500), xlabel='times as fast as the peer, on two CPU cores')
    ax.invert_yaxis()
    figure.savefig(args.image, dpi=110)


if __name__ == '__main__':
    main()
