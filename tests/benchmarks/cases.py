"""What users call, beside its alternatives. Each case is a title and the calls by contender."""

import compileall
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import kpnn2
import numpy as np
import pandas as pd
import torch
from attention import attention_step
from captum.attr import LayerConductance
from graph_layers import PlainNetwork
from loading import drain, ready_made
from networks import BagNetwork, DenseHop, HopLoop, Iterated, Mixed, Swish, Unrolled, training_step
from priors import PRIORS, real
from torch import nn
from torch_geometric import explain
from torch_geometric.loader import DataLoader as StockLoader

import kpnn2_pyg as kp

OURS = "ours"
# Dense layers are tried as a peer up to this many weights, and kpnn2 up to this many edges.
DENSE_LIMIT, KPNN2_LIMIT = 30_000_000, 1_000_000
# Building this many hops sets off a full garbage collection now and then, which takes about as long
# as the build. Timing several builds together charges each contender its share.
DEEP = 1000


@cache
def parsed(name, width=1):
    """The edges, our spec and kpnn2's."""
    edges = PRIORS[name]()
    widths = dict.fromkeys(edges.target, width) if width > 1 else None
    theirs = kpnn2.parse_layered(edges, widths=widths) if len(edges) < KPNN2_LIMIT else None
    return edges, kp.parse_layered(edges, widths=widths), theirs


def networks(name, width=1, act=nn.Tanh, dropout=0, norm=False, signed=False):
    edges, spec, theirs = parsed(name, width)
    options = {"act": act, "dropout": dropout, "norm": norm}
    if signed:
        spec = kp.parse_layered(edges.assign(sign=1), sign="sign")
    models = {
        OURS: kp.HopStack(spec, act(), dropout=dropout, norm="batch" if norm else None),
        "embedding_bag": BagNetwork(spec, signed=signed, **options),
    }
    # Past its limit, kpnn2's layers are built on our spec, as its parser would take minutes.
    library = kp if theirs is None else kpnn2

    def layer(hop):
        sizes = hop.out_features, hop.in_features
        held = {"constraint": nn.Softplus()} if signed else {}
        return kpnn2.PackedLinear(hop.source_index, hop.target_index, *sizes, **held)

    models["kpnn2"] = HopLoop(library, theirs or spec, layer=layer, **options)
    if sum(hop.in_features * hop.out_features for hop in spec.hops) < DENSE_LIMIT and not signed:
        models["dense"] = HopLoop(kp, spec, layer=DenseHop, **options)
    return models


def samples(name, batch, *channels):
    return torch.randn(batch, len(parsed(name)[1].input_nodes), *channels)


def steps(models, x):
    return {name: training_step(model, x) for name, model in models.items()}


def repeat(call, times):
    for _ in range(times):
        call()


def shapes(name):
    """Parsing, inference and training on one prior."""
    edges, spec, theirs = parsed(name)
    if theirs is not None:
        builds = {
            OURS: lambda: kp.HopStack(kp.parse_layered(edges)),
            "kpnn2": lambda: HopLoop(kpnn2, kpnn2.parse_layered(edges)),
        }
        if len(spec.hops) < DEEP:
            yield "parse and build", builds
        else:
            yield "parse and build, 8 times", {k: partial(repeat, b, 8) for k, b in builds.items()}
    models, one = networks(name), samples(name, 1)
    yield "inference, batch 1", {k: partial(torch.no_grad()(m), one) for k, m in models.items()}
    for batch in (64, 512) if theirs is not None else (64,):
        yield f"training, batch {batch}", steps(models, samples(name, batch))
    loops = {**models, OURS: HopLoop(kp, spec)}
    yield "a loop over hops, batch 64", steps(loops, samples(name, 64))


def options(name, batch=256):
    """Training with each of the stack's options."""
    x, (_, spec, theirs) = samples(name, batch), parsed(name)
    variants = {
        "plain": {},
        "dropout": {"dropout": 0.3},
        "batch norm": {"norm": True},
        "signs": {"signed": True},
        "6 units per node": {"width": 6},
        "Mish": {"act": nn.Mish},
        "GELU": {"act": nn.GELU},
        "an activation of one's own": {"act": Swish},
    }
    for title, settings in variants.items():
        yield title, steps(networks(name, **settings), x)
    mixed = {k: Mixed(model, x.shape[1], 3) for k, model in networks(name).items()}
    yield (
        "3 channels",
        steps({**mixed, OURS: kp.HopStack(spec, channels=3)}, samples(name, batch, 3)),
    )
    masked = {
        OURS: HopLoop(kp, spec, layer=kp.MaskedLinear.from_hop),
        "kpnn2": HopLoop(kpnn2, theirs, layer=lambda hop: kpnn2.MaskedLinear(hop.to_mask())),
        "dense": HopLoop(kp, spec, layer=DenseHop),
    }
    yield "MaskedLinear", steps(masked, x)


def names(name, batch=256):
    """Lookups, labels and alignment."""
    edges, ours, theirs = parsed(name)
    columns = np.random.default_rng(0).permutation(ours.input_nodes).tolist()
    source, target = edges.iloc[len(edges) // 2, :2]
    scores = samples(name, batch)

    def both(call):
        return {OURS: partial(call, kp, ours), "kpnn2": partial(call, kpnn2, theirs)}

    yield "parse_adjacency", both(lambda library, _: library.parse_adjacency(edges))
    yield "align_inputs", both(lambda library, spec: library.align_inputs(columns, spec))
    yield "edge_location", both(lambda _, spec: spec.edge_location(source, target))
    yield "node_table", both(lambda _, spec: spec.node_table())
    yield "to_dict and from_dict", both(lambda _, spec: type(spec).from_dict(spec.to_dict()))
    yield (
        "map_node_attributions",
        both(lambda lib, spec: lib.map_node_attributions(scores, spec, 0)),
    )


def tools(name, batch=64):
    """Loading, attention, explanation and checkpoints."""
    edges, spec, theirs = parsed(name)
    x, models = samples(name, batch), networks(name)
    stack, loop = models[OURS], models["kpnn2"]
    dataset = kp.PriorDataset(spec, pd.DataFrame(x.numpy(), columns=spec.input_nodes), x[:, 0])
    yield (
        "loading a batch",
        {
            OURS: drain(kp.DataLoader(dataset, batch, shuffle=True)),
            "PyG": drain(StockLoader(ready_made(dataset), batch, shuffle=True)),
        },
    )
    yield (
        "attention, batch 8",
        {
            key: attention_step(
                lib.PackedMultiheadAttention.from_adjacency(lib.parse_adjacency(edges), 32, 4), 8
            )
            for key, lib in ((OURS, kp), ("kpnn2", kpnn2))
        },
    )

    def captum():
        for act in loop.acts[:-1]:
            LayerConductance(loop, act).attribute(x, target=0, n_steps=10)

    yield (
        "conductance, 10 steps",
        {
            OURS: lambda: kp.node_attributions(stack, x, n_steps=10),
            "kpnn2": captum,
        },
    )
    yield "GNNExplainer, 10 epochs", explainers(spec, stack, next(iter(kp.DataLoader(dataset, 8))))

    path = Path(tempfile.mkdtemp()) / "model"

    def ours():
        kp.save_checkpoint(path, stack)
        kp.load_checkpoint(path, kp.HopStack(kp.load_spec(path)))

    def peer():
        torch.save({"spec": theirs.to_dict(), "state": loop.state_dict()}, path)
        stored = torch.load(path, weights_only=True)
        model = HopLoop(kpnn2, kpnn2.LayeredSpec.from_dict(stored["spec"]))
        model.load_state_dict(stored["state"])

    yield "save and restore", {OURS: ours, "kpnn2": peer}


def explainers(spec, stack, batch):
    """Against PyG's own Explainer on the same network in plain message passing."""
    settings = {
        "explanation_type": "model",
        "node_mask_type": "object",
        "edge_mask_type": "object",
        "model_config": {"mode": "regression", "task_level": "graph", "return_type": "raw"},
    }
    ours = kp.Explainer(stack, explain.GNNExplainer(10), **settings)
    peer = explain.Explainer(PlainNetwork(spec), explain.GNNExplainer(10), **settings)
    return {OURS: lambda: ours(batch), "PyG": lambda: peer(batch.x, batch.edge_index)}


def steady_states():
    """A training step on a cyclic prior, against as many plain iterations."""
    signalling = kp.read_edgelist(real("lembas/macrophage-Model.tsv.gz"))
    regulons = kp.read_edgelist(real("collectri/collectri.csv.gz"))
    for name, edges, batch in [("LEMBAS", signalling, 22), ("CollecTRI", regulons, 64)]:
        model = kp.SteadyState(kp.parse_adjacency(edges))
        x = torch.rand(batch, len(model.spec.input_nodes))
        model(x)
        layer = kpnn2.PackedLinear.from_adjacency(kpnn2.parse_adjacency(edges))
        models = {OURS: model, "embedding_bag": Unrolled(model), "kpnn2": Iterated(model, layer)}
        yield f"{name}, batch {batch}", {k: training_step(m, x, lr=0) for k, m in models.items()}


def start_up():
    """A new process each time. Both libraries have their bytecode, as pip leaves them."""
    compileall.compile_dir(kp.__path__[0], quiet=1)
    folder = Path(tempfile.mkdtemp())
    for name in ("20 nodes", "Reactome"):
        PRIORS[name]().to_csv(folder / f"{name}.csv", index=False)

    def run(library, code):
        command = [sys.executable, "-c", f"import {library} as kp\n{code}"]
        return partial(subprocess.run, command, check=True)

    def both(code, ours_first=""):
        return {OURS: run("kpnn2_pyg", ours_first + code), "kpnn2": run("kpnn2", code)}

    def parse(name):
        path = str(folder / f"{name}.csv")
        return f"import pandas as pd\nspec = kp.parse_layered(pd.read_csv({path!r}))\n"

    step = (
        "import torch\n"
        "layer = kp.PackedLinear(list(range(50)), list(range(50)), 50, 50)\n"
        "layer(torch.ones(4, 50)).sum().backward()"
    )
    train = (
        f"import sys, torch\nsys.path.append({str(Path(__file__).parent)!r})\n"
        "from networks import HopLoop, training_step\n"
        "model = kp.HopStack(spec) if hasattr(kp, 'HopStack') else HopLoop(kp, spec)\n"
        "training_step(model, torch.randn(256, len(spec.input_nodes)))()"
    )
    cold = "import numba, tempfile\nnumba.config.CACHE_DIR = tempfile.mkdtemp()\n"
    yield "import", both("")
    for name in ("20 nodes", "Reactome"):
        yield f"import and parse, {name}", both(parse(name))
        yield "the same, and a step of Adam", both(parse(name) + train)
    yield "import and a layer's first step", both(step)
    yield "the same, compiling", both(step, cold)
