"""Each row of the table in docs/pyg.md."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from helpers import classifier, random_graph, small_task
from torch.nn.utils import prune
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import NeighborLoader, RandomNodeLoader
from torch_geometric.nn import CorrectAndSmooth, to_hetero
from torch_geometric.utils import from_networkx

from pyg_node2grids import GridLoader, Node2GridsNet, Node2GridsTransform, select_neighbors
from pyg_node2grids.datasets import _import_ogb, score


@pytest.fixture
def model():
    return Node2GridsNet(5, 8, 3, k=4, conv_channels=6, feature_dropout=0.5).eval()


def check_subgraphs(make_loader, model):
    data = random_graph(60, 200)
    data.ids = torch.arange(60)
    expected = model(data.x, data.edge_index)
    batches = list(make_loader(Node2GridsTransform(4)(data)))
    assert len(batches) > 1
    for batch in batches:
        assert_close(model(batch), expected[batch.ids])
    with pytest.raises(ValueError, match='stale'):
        model(next(iter(make_loader(Node2GridsTransform(4, materialize=False)(data)))))


def test_random_node_loader(model):
    check_subgraphs(lambda data: RandomNodeLoader(data, 3), model)


@pytest.mark.torch_sparse
def test_neighbor_loader(model):
    check_subgraphs(lambda data: NeighborLoader(data, [2], batch_size=16), model)


def test_compile_as_one_graph(model):
    compiled, grid = torch.compile(model, fullgraph=True), torch.randn(9, 4, 5)
    outs = [net(grid) for net in (compiled, model)]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sum(), list(model.parameters())) for out in outs))
    model.train()
    traced = torch.compile(model, fullgraph=True, backend='aot_eager')
    assert not torch.equal(traced(grid), traced(grid))  # Dropout is in the graph.


def test_export_with_a_free_batch_size(kind):
    data = small_task()
    clf = classifier(batch_norm=True, act='softmax', **kind).fit(data)
    grid, shapes = clf.transform(data).grid, ({0: torch.export.Dim('batch')},)
    program = torch.export.export(clf.model, (grid[:4],), dynamic_shapes=shapes)
    for size in (1, 300):
        assert_close(program.module()(grid[:size]), clf.model(grid[:size]))


def test_onnx(kind, tmp_path):
    onnxruntime = pytest.importorskip('onnxruntime')
    data, path = small_task(), str(tmp_path / 'net.onnx')
    clf = classifier(**kind).fit(data)
    grid, shapes = clf.transform(data).grid, ({0: 'batch'},)
    torch.onnx.export(clf.model, (grid[:4],), path, dynamic_shapes=shapes, external_data=False)
    assert [file.name for file in tmp_path.iterdir()] == ['net.onnx']
    runtime = onnxruntime.InferenceSession(path, providers=['CPUExecutionProvider'])
    for size in (1, 300):
        logits = torch.from_numpy(runtime.run(None, {'x': grid[:size].numpy()})[0])
        assert_close(logits.softmax(1), clf.predict_proba(data)[:size])


def test_explainer(model):
    data = random_graph()
    config = {'mode': 'multiclass_classification', 'task_level': 'node', 'return_type': 'raw'}
    explainer = Explainer(model, GNNExplainer(5), 'model', config, node_mask_type='attributes')
    mask = explainer(data.x, data.edge_index, index=3).node_mask
    read = {3, *select_neighbors(data.edge_index, 4, 30)[3].tolist()} - {-1}
    assert set(mask.any(1).nonzero().view(-1).tolist()) == read

    explainer = Explainer(model, GNNExplainer(5), 'model', config, edge_mask_type='object')
    with pytest.raises((ValueError, RuntimeError), match='grad'):
        explainer(data.x, data.edge_index, index=3)


def test_torchscript_traces_grids_only(model):
    data, grid = random_graph(), torch.randn(3, 4, 5)
    assert_close(torch.jit.trace(model, grid[:2])(grid), model(grid))
    with pytest.raises(Exception, match=r'(?i)script|support|annotation|type'):
        torch.jit.script(model)
    with pytest.raises(RuntimeError, match='cannot be traced'):
        torch.jit.trace(model, (data.x, data.edge_index))


def test_tools_that_change_submodules():
    data, table = random_graph(), Node2GridsTransform(4, materialize=False)
    model = Node2GridsNet(-1, 8, 3, k=4, batch_norm=True, dropout=0)
    with torch.inference_mode():
        model.eval()(table(data))
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model).train()
    model.norm.eval()
    prune.l1_unstructured(model.lin1, 'weight', 0.5)
    for _ in range(2):
        model(table(data)).square().sum().backward()
    assert not model.norm.running_mean.any() and model.conv.weight.grad.any()
    assert not model.lin1.weight_orig.grad[model.lin1.weight_mask == 0].any()

    def loss(parameters):
        return torch.func.functional_call(model, parameters, table(data)).square().sum()

    grads = torch.func.grad(loss)(dict(model.named_parameters()))
    assert_close(2 * grads['slot_conv.weight'], model.conv.weight.grad)


def test_to_hetero_fails(model):
    with pytest.raises((TypeError, ValueError), match=r'Proxy|to_homogeneous|edge_weight'):
        to_hetero(model, (['a'], [('a', 'to', 'a')]))


def test_correct_and_smooth():
    data = small_task(homophily=0.95)
    proba = classifier(net='paper', epochs=2).fit(data).predict_proba(data)
    post = CorrectAndSmooth(20, 0.8, 20, 0.8)
    known = (data.y[data.train_mask], data.train_mask, data.edge_index)
    smoothed = post.smooth(post.correct(proba, *known), *known)
    before, after = (
        score(p.argmax(1)[data.test_mask], data.y[data.test_mask]) for p in (proba, smoothed)
    )
    assert after > before


@pytest.mark.skipif(not importlib.util.find_spec('ogb'), reason='ogb is not installed')
def test_ogb_evaluator():
    data = small_task()
    predicted = classifier().fit(data).predict(data)
    evaluator = _import_ogb().Evaluator('ogbn-products')
    result = evaluator.eval({'y_true': data.y[:, None], 'y_pred': predicted[:, None]})
    assert result['acc'] == pytest.approx(score(predicted, data.y))


def test_lightning(tmp_path):
    lightning = pytest.importorskip('lightning')

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Node2GridsNet(10, 16, 3, k=4)

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch), batch.y)

        def predict_step(self, batch):
            return self.net(batch).argmax(1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    data, module = Node2GridsTransform(4, materialize=False)(small_task()), Module()
    trainer = lightning.Trainer(max_epochs=10, devices=1, logger=False, default_root_dir=tmp_path)
    trainer.fit(module, GridLoader(data, 32, True, input_nodes='train_mask'))
    predicted = torch.cat(trainer.predict(module, GridLoader(data, 128)))  # Rebuilds the loader.
    assert score(predicted, data.y) > 0.7


def test_graphs_from_networkx_and_pandas():
    nx, pd = pytest.importorskip('networkx'), pytest.importorskip('pandas')
    data = small_task()
    edges, nodes = pd.DataFrame(data.edge_index.t().numpy()), pd.DataFrame(data.x.double().numpy())
    graph = nx.empty_graph(300)
    graph.update(nx.from_pandas_edgelist(edges, 0, 1))
    clf = classifier().fit(data)
    for edge_index in (torch.tensor(edges.to_numpy().T), from_networkx(graph).edge_index):
        built = Data(
            x=nodes.to_numpy(), edge_index=edge_index, y=data.y, train_mask=data.train_mask
        )
        assert_close(clf.predict_proba(built), clf.predict_proba(data))
