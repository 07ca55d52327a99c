"""Our ranking, GSEA (gseapy) and ULM (decoupler), each as a table of nodes.

The other two are given our z of each input, so only the way of judging a set differs. Their order
is by the size of the normalised enrichment score and of the t value.
"""

import importlib.util
import warnings

import numpy as np
import pandas as pd

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.ranking.driving import Drivers
from kpnn2_pyg.analysis.upstream import computed_nodes, node_members

PEERS = [
    name
    for name, module in {"GSEA": "gseapy", "ULM": "decoupler"}.items()
    if importlib.util.find_spec(module)
]
_SMALLEST_SET, _LARGEST_GSEA_SET = 3, 500


def rankings(spec, table, y, random, peers, permutations=100, **design):
    """``{method: table}`` for the first target, with ``score``, ``q``, ``rank`` and ``direction``.

    The network and its controls change no score or test, so they get the least effort.
    """
    seed = int(random.integers(2**31))
    quick = {"repeats": 1, "folds": 2, "steps": 1, "controls": [], "progress": False}
    ranking = kp.rank_nodes(spec, table, y, seed=seed, **quick, **design)
    found = {
        "ours": ranking[["score", "p", "q", "direction", "theme"]].isel(target=0).to_dataframe()
    }
    found["ours"].attrs["any_q"] = float(ranking.q.min())
    z = pd.Series(Drivers(ranking).arrays["z"][0], spec.input_nodes, float).dropna()
    sets = gene_sets(spec, z.index) if peers else {}
    if "GSEA" in peers:
        found["GSEA"] = gsea(z, sets, permutations, seed)
    if "ULM" in peers:
        found["ULM"] = ulm(z, sets)
    for name, nodes in found.items():
        nodes = nodes.reindex(found["ours"].index)
        ranks = nodes["score"].rank(ascending=False, method="min", na_option="bottom")
        found[name] = nodes.assign(rank=ranks.astype(int))
    return found


def gene_sets(spec, measured):
    inputs = pd.Index(spec.input_nodes)
    members = node_members(spec)[:, inputs.get_indexer(measured)]
    rows = np.split(np.asarray(measured)[members.indices], members.indptr[1:-1])
    sets = zip(computed_nodes(spec), rows, strict=True)
    return {node: genes.tolist() for node, genes in sets if len(genes) >= _SMALLEST_SET}


def gsea(z, sets, permutations, seed):
    import gseapy

    limits = {"min_size": _SMALLEST_SET, "max_size": min(_LARGEST_GSEA_SET, len(z) - 1)}
    gseapy.utils.logging.disable()
    result = gseapy.prerank(z, sets, permutation_num=permutations, threads=1, seed=seed, **limits)
    table = result.res2d.set_index("Term")
    return _signed(table["NES"].astype(float), table["FDR q-val"].astype(float))


def ulm(z, sets):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import decoupler

        net = pd.Series(sets).explode().rename_axis("source").rename("target").reset_index()
        scores, q = decoupler.mt.ulm(z.to_frame().T, net, tmin=_SMALLEST_SET)
    return _signed(scores.iloc[0], q.iloc[0])


def _signed(scores, q):
    directions = np.where(scores > 0, "up", "down")
    return pd.DataFrame({"score": scores.abs(), "q": q, "direction": directions})


def by_method(results, measure):
    """``{method: [measure(table) for each trial]}``."""
    return {name: [measure(one[name]) for one in results if name in one] for name in results[0]}


def listed(values, form="{}"):
    return ", ".join(f"{name} {form.format(value)}" for name, value in values.items())
