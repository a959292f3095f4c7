"""Classifies the papers of a `HeteroData` by their authors, venues and citations."""

import argparse

import torch
from torch_geometric.data import HeteroData

from pyg_node2grids import Node2GridsClassifier, split_nodes


def make_graph(size: int, num_fields: int = 4) -> HeteroData:
    """Most links stay within a field. Authors have no features, and each link is given one way."""
    field = torch.arange(size) % num_fields

    def linked(count: int, links_each: int) -> torch.Tensor:
        """`[2, E]`: for each paper, some of `count` nodes, whose field is their id's remainder."""
        papers = torch.arange(size).repeat(links_each)
        at_random = torch.randint(num_fields, papers.shape)
        fields = torch.where(torch.rand(papers.shape) < 0.6, field[papers], at_random)
        return torch.stack(
            [papers, torch.randint(count // num_fields, papers.shape) * num_fields + fields]
        )

    data = HeteroData()
    data['paper'].x = torch.randn(size, 16) + 0.5 * torch.eye(16)[field]
    data['paper'].y = field
    data['author'].num_nodes = size // 2
    data['venue'].num_nodes = 20
    data['paper', 'by', 'author'].edge_index = linked(size // 2, 3)
    data['paper', 'in', 'venue'].edge_index = linked(20, 1)
    data['paper', 'cites', 'paper'].edge_index = linked(size, 2)
    return data


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--papers', type=int, default=4000)
args = parser.parse_args()

torch.manual_seed(0)
data = split_nodes(make_graph(args.papers), val=0.2, test=0.2, seed=0)
classifier = Node2GridsClassifier(seed=0).fit(data)
test_score = classifier.score(data, 'test_mask')
print(f'Test accuracy: {test_score:.3f}')

effects = classifier.explain(data, 0).block_effects
for name in sorted(effects, key=effects.get, reverse=True)[:3]:
    print(f'{effects[name]:+.2f}  {name}')
