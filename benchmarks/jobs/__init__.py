"""The jobs of `suite`, `paper`, `speed` and `scale`. Each has `arguments()` and `main(args)`."""

import argparse
import importlib
import sys


def run_job(doc: str | None, jobs: dict[str, str], default: str | None = None) -> None:
    """Imports only the job that was asked for, as some measure the memory of the whole process.

    Args:
        jobs: A line of help for the name of each module.
        default: The job to run if the first argument names none.
    """
    parser = argparse.ArgumentParser(description=doc)
    subparsers = parser.add_subparsers(dest='job', metavar='JOB', required=True)
    for name, summary in jobs.items():
        subparsers.add_parser(name, help=summary)

    words = sys.argv[1:]
    if default is not None and words and words[0] not in (*jobs, '-h', '--help'):
        words = [default, *words]
    name = parser.parse_args(words[:1]).job

    job = importlib.import_module(f'{__name__}.{name}')
    job_parser = job.arguments()
    job_parser.prog = f'{parser.prog} {name}'
    job.main(job_parser.parse_args(words[1:]))
