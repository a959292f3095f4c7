"""Seconds, each beside another way to do the same work. Run nothing else at the same time."""

from jobs import run_job

JOBS = {
    'throughput': 'training nodes a second, beside SIGN and GraphSAGE',
    'small_graphs': 'batching, inference, a full-batch step and fit on small graphs',
    'selection': 'selecting the slots, and updating them',
    'large_x': 'fitting and predicting with large features',
    'fresh_process': 'the first fit of a process',
}

if __name__ == '__main__':
    run_job(__doc__, JOBS)
