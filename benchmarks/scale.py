"""Seconds and the memory of the whole process, on the largest inputs."""

from jobs import run_job

JOBS = {
    'full_size': "a random graph of Amazon2M's size",
    'large_database': 'four linked tables with times',
    'large_graph': "a random graph of papers100M's shape, in files",
    'large_tables': 'tables of nodes and edges with string ids',
    'serving': 'the scores of a fitted forecast, for all customers and for ten',
}

if __name__ == '__main__':
    run_job(__doc__, JOBS)
