"""Lifting and one SAN layer, forward and backward, beside TopoNetX and TopoModelX.

pip install --no-deps topomodelx==0.0.1 toponetx==0.2.0 trimesh && pip install pyarrow
"""

import argparse
import multiprocessing
import time
import warnings

import networkx as nx
import torch
from measure import alternate, resident_megabytes, start

import kpnn2_pyg as kp

CHANNELS = 16


def make_graph(edges):
    return nx.powerlaw_cluster_graph(edges // 4 + 4, 4, 0.5, seed=0)


def lift_ours(graph):
    cx = kp.lift(graph, max_rank=2)
    return cx.up_laplacian(1), cx.down_laplacian(1)


def lift_theirs(graph):
    import toponetx

    cx = toponetx.graph_to_clique_complex(graph, max_rank=2)
    return cx.up_laplacian_matrix(1), cx.down_laplacian_matrix(1)


def layer_step(library, graph):
    """Two hops and five harmonic steps in both libraries; the input needs a gradient too."""
    if library == "TopoModelX":
        from topomodelx.nn.simplicial.san import SAN
        from topomodelx.utils.sparse import from_sparse

        warnings.filterwarnings("ignore", "Sparse invariant checks")
        model, structure = SAN(CHANNELS, CHANNELS, n_layers=1), map(from_sparse, lift_theirs(graph))
    else:
        data = kp.lift(graph, max_rank=2).to_data(1)
        model = kp.SAN(CHANNELS, CHANNELS, num_layers=1)
        structure = data.edge_index, data.edge_type, data.edge_weight
    structure = list(structure)
    x = torch.randn(graph.number_of_edges(), CHANNELS, requires_grad=True)
    return lambda: model(x, *structure).sum().backward()


def measure_layer(library, edges, threads):
    """Milliseconds for the first and for a later step, and this whole process's peak MB."""
    torch.set_num_threads(threads)
    layer_step(library, make_graph(200))()
    step = layer_step(library, make_graph(edges))
    began = time.perf_counter()
    step()
    first = (time.perf_counter() - began) * 1e3
    # TopoModelX keeps nothing between steps, and one is slow enough.
    later = first if library == "TopoModelX" else alternate({"": step}, 2, seconds=1)[""]
    return first, later, resident_megabytes("VmHWM")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"edges": 5000, "large": 100_000, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    start(options.threads)

    for edges in (options.edges, options.large):
        graph = make_graph(edges)
        calls = {"ours": lambda g=graph: lift_ours(g), "theirs": lambda g=graph: lift_theirs(g)}
        ms = alternate(calls, rounds=1, seconds=0.5)
        print(
            f"Lift with Laplacians, {graph.number_of_edges():,} edges: {ms['ours']:,.1f} ms; "
            f"TopoNetX {ms['theirs']:,.1f} ms; {ms['theirs'] / ms['ours']:.1f}x"
        )

    runs = ("kpnn2_pyg", options.edges), ("TopoModelX", options.edges), ("kpnn2_pyg", options.large)
    found = []
    for library, edges in runs:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found.append(pool.apply(measure_layer, (library, edges, options.threads)))
        first, later, memory = found[-1]
        print(
            f"{library}, {edges:,} edges: {later:,.1f} ms a step (the first {first:,.1f} ms); "
            f"process peak {memory:,.0f} MB"
        )
    print(f"A step at {options.edges:,} edges: {found[1][1] / found[0][1]:,.0f}x TopoModelX")


if __name__ == "__main__":
    main()
