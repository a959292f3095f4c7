"""The paper's experiments."""

from jobs import run_job

JOBS = {
    'accuracy': 'Tables II, III and V: the citation graphs and Amazon2M',
    'ppi': 'Table IV: PPI',
    'ablation': 'Table VI: the second hop, fusion and attention',
    'simulated': 'Fig. 4: simulated graphs, beside a GCN',
    'sweep': 'Fig. 5: k and theta',
    'attention': 'Fig. 6: the attention of each slot',
}

if __name__ == '__main__':
    run_job(__doc__, JOBS)
