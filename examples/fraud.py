"""Finds fraud in one flat table of payments, whose accounts and devices are only repeated ids."""

import argparse

import numpy as np
import pandas as pd

from pyg_node2grids import Node2GridsClassifier, from_tables, split_nodes


def make_payments(size: int) -> pd.DataFrame:
    """Thieves use a device for a few weeks, on the accounts of others."""
    rng = np.random.default_rng(0)
    day, is_fraud = np.sort(rng.random(size)) * 360, rng.random(size) < 0.04
    account = rng.integers(size // 30, size=size)
    of_thieves = size + day.astype(int) // 20 * 3 + rng.integers(3, size=size)
    is_stolen = is_fraud & (rng.random(size) < 0.8)
    return pd.DataFrame(
        {
            'account': account,
            'device': np.where(is_stolen, of_thieves, account),
            'paid': pd.Timestamp('2025-01-01') + pd.to_timedelta(day, 'D').round('s'),
            'amount': rng.lognormal(3 + 0.3 * is_fraud),
            'is_fraud': is_fraud,
        }
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--payments', type=int, default=30_000)
args = parser.parse_args()

data = from_tables(
    {'payments': make_payments(args.payments), 'accounts': None, 'devices': None},
    links={'payments': {'account': 'accounts', 'device': 'devices'}},
    y=('payments', 'is_fraud'),
    time={'payments': 'paid'},
)
data = split_nodes(data, gap='7D')  # A payment is known to be fraud a week later.
classifier = Node2GridsClassifier(metric='roc_auc', label_delay='7D', seed=0).fit(data)
report = classifier.report(data)
print(report)

suspects = classifier.predict_frame(data, 'test_mask').nlargest(3, True)
print(classifier.reasons(data, suspects.index).to_string())
