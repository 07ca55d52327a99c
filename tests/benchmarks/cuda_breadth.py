"""Training steps on a GPU, for other priors, options and layers. See docs/gpu.md."""

import argparse
import re
from functools import partial

import cases
import kpnn2
import torch
from cuda_step import finished, on_gpu, training_step
from measure import alternate
from networks import Iterated, Swish, Unrolled
from priors import real
from torch import nn

import kpnn2_pyg as kp

OPTIONS = {
    "dropout": {"dropout": 0.3},
    "signs": {"signed": True},
    "6 units per node": {"width": 6},
    "batch norm": {"norm": True},
    "an own activation": {"act": Swish},
}


class SelfAttention(nn.Module):
    def __init__(self, library, edges):
        super().__init__()
        spec = library.parse_adjacency(edges)
        self.layer = library.PackedMultiheadAttention.from_adjacency(spec, 32, 4)

    def forward(self, x):
        return self.layer(x, x, x)[0]


def stacks(name, **options):
    return cases.networks(name, **options), [len(cases.parsed(name)[1].input_nodes)]


def steady(path):
    edges = kp.read_edgelist(real(path))
    model = kp.SteadyState(kp.parse_adjacency(edges))
    width = len(model.spec.input_nodes)
    model(torch.randn(64, width))
    layer = kpnn2.PackedLinear.from_adjacency(kpnn2.parse_adjacency(edges))
    peers = {"embedding_bag": Unrolled(model), "kpnn2": Iterated(model, layer)}
    return {cases.OURS: model, **peers}, [width]


def attention():
    edges, spec, _ = cases.parsed("Reactome")
    models = {cases.OURS: SelfAttention(kp, edges), "kpnn2": SelfAttention(kpnn2, edges)}
    return models, [spec.registry.num_nodes, 32]


def rows():
    """A title, a function that gives the contenders and a sample's shape, and two batch sizes."""
    for name in ("20 nodes", "hub", "nearly dense", "NeST", "CollecTRI", "GMT"):
        yield name, partial(stacks, name), (256, 4096)
    for title, options in OPTIONS.items():
        yield f"Reactome, {title}", partial(stacks, "Reactome", **options), (256, 4096)
    yield "steady, LEMBAS", partial(steady, "lembas/macrophage-Model.tsv.gz"), (64, 1024)
    yield "steady, CollecTRI", partial(steady, "collectri/collectri.csv.gz"), (64, 1024)
    yield "Reactome, attention", attention, (8, 64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the rows to run")
    only = parser.parse_args().only
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':30}{'batch':>6}{'ours (ms)':>10}{'kpnn2':>9}{'best other':>12}")
    for title, make, batches in rows():
        if not re.search(only, title):
            continue
        models, shape = make()
        for batch in batches:
            x = torch.randn(batch, *shape, device="cuda")
            steps = {k: training_step(on_gpu(m), x, lr=0) for k, m in models.items()}
            ms = alternate({k: partial(finished, step) for k, step in steps.items()}, 2, 0.05)
            ours, theirs = ms.pop(cases.OURS), ms.pop("kpnn2")
            other = f"{min(ms.values()) / ours:11.2f}x {min(ms, key=ms.get)}" if ms else ""
            print(f"{title:30}{batch:6}{ours:10.2f}{theirs / ours:8.2f}x{other}", flush=True)


if __name__ == "__main__":
    main()
