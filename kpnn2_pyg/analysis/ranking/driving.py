"""Which inputs carry a node's score."""

import base64
import json
import zlib
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from safetensors import SafetensorError
from safetensors.numpy import load, save
from scipy import sparse
from scipy.sparse import csr_array

from kpnn2_pyg.analysis.ranking.statistics.findings import Findings
from kpnn2_pyg.analysis.ranking.stored import checked, node_of, one_target, target_names
from kpnn2_pyg.analysis.upstream import computed_nodes
from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.prior.spec import Spec


def drivers(ranking: xr.Dataset, node: Any, target: Any = None) -> pd.DataFrame:
    """The measured inputs of a node, strongest first.

    Parameters
    ----------
    ranking
        From `rank_nodes`, or read back from its netCDF file.
    node
        A node's ID, or its display name if no other node has that.
    target
        The class or outcome. It may be left out if the ranking has only one.

    Returns
    -------
    A row per input. ``effect`` is the difference from the control in the table's units, or the
    slope on a quantity, or about the log hazard ratio; ``z`` is
    that effect over its standard error, as a normal score; and
    ``share`` is the input's part of the node's signal (z²) above the average.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": [*"abcdef"], "target": [*"PPPQQQ"]})
    >>> spec = kp.parse_layered(edges)
    >>> table = kp.simulate(spec, "P", samples=80).data
    >>> ranking = kp.rank_nodes(spec, table, table["b"] > 0, repeats=1, progress=False)
    >>> kp.drivers(ranking, "P").index[0]
    'b'
    """
    ranking = checked(ranking, ["label"])
    return Drivers(ranking).of(node_of(ranking, node), one_target(ranking, target))


def above_average(z: np.ndarray) -> np.ndarray:
    return (z**2 - np.nanmean(z**2)).clip(min=0)


def stored_inputs(spec: Spec, members: csr_array, findings: list[Findings]) -> xr.DataArray:
    """A checksum per target, with what `drivers` reads in its attributes.

    Axes of their own would multiply the rows of every table that is made from the ranking. Joining
    rankings keeps the attributes of the first only, which the checksums reveal.
    """
    pairs = sparse.vstack([found.pair_shares for found in findings], format="coo")
    arrays = {
        "starts": members.indptr.astype(np.int64),
        "members": members.indices.astype(np.int32),
        "z": np.array([found.z for found in findings], np.float32),
        "effect": np.array([found.effect for found in findings], np.float32),
        "pairs": np.array([pairs.row, pairs.col], np.int32),
        "pair_shares": pairs.data.astype(np.float32),
    }
    names = {"nodes": computed_nodes(spec), "inputs": spec.input_nodes}
    attrs = {"names": json.dumps(names), "arrays": base64.b64encode(save(arrays)).decode()}
    return xr.DataArray(list(map(_checksum, arrays["z"])), dims="target", attrs=attrs)


def _checksum(z: np.ndarray) -> int:
    return zlib.crc32(z.astype("<f4").tobytes()) >> 1


class Drivers:
    """Reads what `stored_inputs` wrote, once for any number of nodes."""

    def __init__(self, ranking: xr.Dataset) -> None:
        try:
            stored = ranking["inputs"].attrs
            self.arrays = load(base64.b64decode(stored["arrays"]))
            names = json.loads(stored["names"])
        except (KeyError, ValueError, SafetensorError):
            raise Kpnn2Error(
                "This ranking holds no statistics per input. Pass the whole result of rank_nodes, "
                "with its variable `inputs`. A ranking from release 0.1.0 must be made again."
            ) from None
        self.inputs = pd.Index(names["inputs"], name="input")
        self.nodes = {name: row for row, name in enumerate(names["nodes"])}
        own = {_checksum(z): row for row, z in enumerate(self.arrays["z"])}
        found = ranking["inputs"].max([dim for dim in ranking["inputs"].dims if dim != "target"])
        checksums = zip(target_names(ranking), np.ravel(found).tolist(), strict=False)
        self.targets = {name: own[value] for name, value in checksums if value in own}

    def strongest(self, node: str, target: str, count: int = 5) -> list[str]:
        """Names, each with the sign of its effect."""
        table = self.of(node, target).head(count)
        carrying = table["z"][table["share"] > 0]
        return [f"{name} ({'+' if z > 0 else '-'})" for name, z in carrying.items()]

    def of(self, node: str, target: str) -> pd.DataFrame:
        if node not in self.nodes or target not in self.targets:
            raise Kpnn2Error(
                f"The ranking has no inputs for {brief(node)} and {brief(target)}. Pass it as "
                "rank_nodes gave it, not joined with another."
            )
        arrays, row, number = self.arrays, self.nodes[node], self.targets[target]
        z, effect = arrays["z"][number].astype(float), arrays["effect"][number].astype(float)
        own = arrays["members"][slice(*arrays["starts"][row : row + 2])]
        own, shares = own[np.isfinite(z[own])], above_average(z)
        if (is_pair := arrays["pairs"][0] == number * len(self.nodes) + row).any():
            inputs, values = arrays["pairs"][1, is_pair], arrays["pair_shares"][is_pair]
            shares = np.bincount(inputs, values, len(z)).astype(float)
        shares = shares[own]
        table = pd.DataFrame(
            {"effect": effect[own], "z": z[own], "share": shares / (shares.sum() or 1)},
            self.inputs[own],
        )
        return table.iloc[np.lexsort([-np.abs(z[own]), -shares])]
