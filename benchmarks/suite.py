"""Scores on a folder of graphs, which graphs.py describes. The default job is `scores`."""

from jobs import run_job

JOBS = {
    'scores': 'the presets, an ablation of the default, and nine peers',
    'labels': 'the default and four peers, at several numbers of labels a class',
    'hard_cases': 'edges that are noise, very few labels, and other seeds',
    'rare_classes': 'two classes, beside gradient boosting',
    'tables': 'numeric columns as tables, clean and spoiled',
}

if __name__ == '__main__':
    run_job(__doc__, JOBS, default='scores')
