"""Finds the rare bad accounts in two tables, then scores and explains next month's."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from pyg_node2grids import Node2GridsClassifier, from_pandas, split_nodes


def make_tables(size: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Bad accounts tend to be new, free and linked to each other. A third were never reviewed."""
    rng = np.random.default_rng(seed)
    is_bad, ids = rng.random(size) < 0.05, np.array([f'acct-{seed}-{i}' for i in range(size)])
    age = pd.to_timedelta(rng.exponential(np.where(is_bad, 200, 500)), 'D')
    plans = rng.choice(['free', 'pro', 'team'], size)
    accounts = pd.DataFrame(
        {
            'joined': pd.Timestamp('2026-01-01') - age,
            'plan': np.where(is_bad & (rng.random(size) < 0.4), 'free', plans),
            'spend': np.where(rng.random(size) < 0.2, np.nan, rng.lognormal(3 - is_bad / 2)),
            'verified': rng.random(size) < np.where(is_bad, 0.4, 0.7),
            'status': np.where(is_bad, 'bad', 'good'),
        },
        index=pd.Index(ids, name='account'),
    )
    accounts['status'] = accounts['status'].mask(rng.random(size) < 1 / 3)
    pairs = [rng.choice(ids, (3 * size, 2)), rng.choice(ids[is_bad], (is_bad.sum(), 2))]
    return accounts, pd.DataFrame(np.concatenate(pairs), columns=['payer', 'payee'])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--accounts', type=int, default=10_000)
args = parser.parse_args()

accounts, payments = make_tables(args.accounts, seed=0)
data = from_pandas(accounts, payments, source='payer', target='payee', y='status')
data = split_nodes(data, val=0.2, test=0.2, seed=0)
classifier = Node2GridsClassifier(class_weight='balanced', metric='roc_auc', seed=0).fit(data)
test_score = classifier.score(data, 'test_mask')
print(f'Test AUC: {test_score:.3f}')

with tempfile.TemporaryDirectory() as folder:
    classifier.save(Path(folder, 'model.pt'))
    classifier = Node2GridsClassifier.load(Path(folder, 'model.pt'))

# Next month, the reviewed accounts are input, and the others are scored. Nothing is retrained.
accounts, payments = make_tables(args.accounts, seed=1)
data = from_pandas(accounts, payments, source='payer', target='payee', y='status')
data.train_mask = data.y >= 0
suspects = classifier.predict_frame(data, ~data.train_mask).nlargest(5, 'bad')
print(suspects)

explanation = classifier.explain(data, suspects.index[0])
effects = pd.Series(explanation.node_mask.sum(1) + explanation.label_mask, accounts.index)
print(f'What speaks against {suspects.index[0]}:')
print(accounts.assign(effect=effects).nlargest(3, 'effect'))
