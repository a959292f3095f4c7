"""Scores today's customers with the model of shop.py, and writes that to a database of results."""

import argparse
import sqlite3
from contextlib import closing

from pyg_node2grids import Node2GridsClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('file', nargs='?', default='shop.sqlite')
parser.add_argument('--model', default='churn.pt')
parser.add_argument('--results', default='scores.sqlite')
args = parser.parse_args()

scores = Node2GridsClassifier.load(args.model).forecast(args.file)
print(scores.nlargest(5, 'none'))

with closing(sqlite3.connect(args.results)) as connection:
    scores.assign(time=scores.attrs['at']).to_sql('scores', connection, if_exists='append')
