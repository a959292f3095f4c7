"""Trains on a RelBench task about entities, and scores it with the task's own `evaluate`.

It takes two classes, many classes and quantities, as forecasts or as columns to complete.
It needs `pip install relbench`, which downloads a data set that is not a local folder.
"""

import argparse

import pandas as pd
import relbench
import torch
from relbench.base import AutoCompleteTask, TaskType
from sklearn.metrics import accuracy_score

from pyg_node2grids import Node2GridsClassifier, Node2GridsRegressor, from_tables

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('dataset', help="a name such as 'rel-f1', or a folder")
parser.add_argument('task', help="a name such as 'driver-dnf'")
args = parser.parse_args()

task = relbench.load_dataset(args.dataset).load_task(args.task)
if task.task_type in (TaskType.MULTILABEL_CLASSIFICATION, TaskType.RECOMMENDATION):
    parser.error(f"'{args.task}' is a task of {task.task_type.value}, which this script cannot do")

# To complete a column, the model needs the test rows too. It still reads only each one's past.
database = task.get_db(upto_test_timestamp=not isinstance(task, AutoCompleteTask))
tables, links, time = {}, {}, {}
for name, table in database.table_dict.items():
    tables[name] = table.df.set_index(table.pkey_col) if table.pkey_col else table.df
    links[name], time[name] = table.fkey_col_to_pkey_table, table.time_col

parts = {part: task.get_table(part).df for part in ('train', 'val', 'test')}  # No test labels.
examples = pd.concat(parts)[[task.entity_col, task.time_col, task.target_col]]
if task.task_type != TaskType.MULTICLASS_CLASSIFICATION:
    examples = examples.astype({task.target_col: float})
data = from_tables(
    tables | {'examples': examples.reset_index(drop=True)},
    links | {'examples': {task.entity_col: task.entity_table}},
    y=('examples', task.target_col),
    time=time | {'examples': task.time_col},
)
for part in parts:
    data['examples'][f'{part}_mask'] = torch.tensor(examples.index.get_level_values(0) == part)

# RelBench's labels start just after an example's time, so the rows of that time are known.
options = {'include_cutoff': True, 'label_delay': task.timedelta, 'seed': 0}
# The database of a forecast ends where its test begins, so the later examples find it stopped.
test = {'data': data, 'nodes': 'test_mask', 'check': False}
if task.task_type == TaskType.REGRESSION:
    model = Node2GridsRegressor(loss='absolute_error', **options).fit(data)
    scores = task.evaluate(model.predict(**test).numpy())
elif task.task_type == TaskType.BINARY_CLASSIFICATION:
    model = Node2GridsClassifier(metric='roc_auc', **options).fit(data)
    scores = task.evaluate(model.predict_proba(**test)[:, 1].numpy())
else:  # RelBench has no metric of its own for many classes.
    model = Node2GridsClassifier(**options).fit(data)
    scores = task.evaluate(model.classes_[model.predict(**test)], metrics=[accuracy_score])
print(scores)
