"""Scores today's customers with the model of shop.py, and writes that to a database of results."""

import argparse
import sqlite3
from contextlib import closing

from pyg_node2grids import Forecast, Node2GridsClassifier, from_tables, read_tables

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('file', nargs='?', default='shop.sqlite')
parser.add_argument('--model', default='churn.pt')
parser.add_argument('--results', default='scores.sqlite')
args = parser.parse_args()

tables, links = read_tables(args.file)
churn = Forecast('customers', 'orders', '30D', 'any', active='90D')
data = from_tables(tables, links, y=churn, time={'orders': 'placed'})

classifier = Node2GridsClassifier.load(args.model)
scores = classifier.predict_frame(data, 'latest_mask')
reasons = classifier.reasons(data, scores.nlargest(20, 'none').index, target='none')
print(reasons.head(6).to_string())

with closing(sqlite3.connect(args.results)) as connection:
    scores.to_sql('scores', connection, if_exists='append')
    reasons.to_sql('reasons', connection, if_exists='append')
