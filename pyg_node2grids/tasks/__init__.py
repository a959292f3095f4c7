"""What is predicted: the labels, the loss, the answer and the score of each kind of task."""

from .base import UNKNOWN, Labels, Task, plain_names
from .classes import Classes, MultiLabel, classification
from .metrics import evaluate
from .quantities import LOSSES, Regression, regression

__all__ = [
    'LOSSES',
    'UNKNOWN',
    'Classes',
    'Labels',
    'MultiLabel',
    'Regression',
    'Task',
    'classification',
    'evaluate',
    'plain_names',
    'regression',
]
