"""The kinds of task, each with its labels, its loss, its predictions and its score."""

from .base import UNKNOWN, Labels, Task, plain_names
from .classes import Classes, MultiLabel, classification
from .metrics import evaluate
from .quantities import LOSSES, Regression, regression
