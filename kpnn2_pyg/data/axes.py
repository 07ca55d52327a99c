"""An xarray index for a node axis on which wide nodes repeat."""

from typing import Any

import numpy as np
import xarray as xr
from xarray.indexes import PandasIndex


class NodeIndex(PandasIndex):
    """Selecting a list of names gives all units of each; a plain index would refuse."""

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> Any:
        (wanted,) = labels.values()
        if isinstance(wanted, slice) or np.ndim(wanted) != 1 or np.asarray(wanted).dtype == bool:
            return super().sel(labels, method, tolerance)
        names = np.asarray(wanted, dtype=object)
        positions, missing = self.index.get_indexer_non_unique(names)
        if len(missing):
            raise KeyError(f"no node named {names[missing][:5].tolist()}")
        return xr.IndexSelResult({self.dim: positions})

    def isel(self, indexers: Any) -> Any:
        """Once names are unique again, a plain index, which aligns with any other."""
        found = super().isel(indexers)
        if found is None or not found.index.is_unique:
            return found
        return PandasIndex(found.index, found.dim, found.coord_dtype)
