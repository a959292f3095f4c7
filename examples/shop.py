"""Learns from a shop's database who will stop ordering, and what each customer will spend.

Run make_shop.py first, and shop_scores.py afterwards.
"""

import argparse

from pyg_node2grids import (
    Forecast,
    Node2GridsClassifier,
    Node2GridsRegressor,
    describe_tables,
    from_tables,
    read_tables,
    split_nodes,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('file', nargs='?', default='shop.sqlite')
parser.add_argument('--model', default='churn.pt')
args = parser.parse_args()

tables, links = read_tables(args.file)

spending = Forecast('customers', 'orders', '30D', 'sum', 'products.price', active='90D')
data = from_tables(tables, links, y=spending, time={'orders': 'placed'})
print(describe_tables(data).to_string())  # What is read, what is left out, and why.
spending_report = Node2GridsRegressor(seed=0).fit(data).report(data)
print(spending_report)

churn = Forecast('customers', 'orders', '30D', 'any', active='90D')
data = from_tables(tables, links, y=churn, time={'orders': 'placed'})
classifier = Node2GridsClassifier(seed=0).fit(data)
churn_report = classifier.report(data)
print(churn_report)
print(classifier.reasons(data, 'latest_mask', target='none').head(6).to_string())

# The scores are known. So the model to deploy learns from the latest labels too.
Node2GridsClassifier(seed=0).fit(split_nodes(data, val=0, test=0)).save(args.model)
