"""The kernels' shuffles are right for every width of register, whichever this machine has."""

import numba
import numpy as np
import pytest

from kpnn2_pyg.kernels.vectors import shuffles
from kpnn2_pyg.kernels.vectors.lanes import LANES, pointer, store
from kpnn2_pyg.kernels.vectors.shuffles import dots, dots_with, read_block, write_block


@pytest.fixture(params=[128, 256, 512])
def bits(request, monkeypatch):
    monkeypatch.setattr(shuffles, "register_bits", lambda _: request.param)
    return request.param


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_blocks_are_transposed_both_ways(bits, dtype):
    @numba.njit
    def there_and_back(matrix, tile, units, out, count, zero):
        tile = pointer(tile, zero)
        read_block(pointer(matrix, zero), 21, count, tile)
        write_block(tile, pointer(units, np.uint32(0)), pointer(out, zero), LANES, count)

    rng = np.random.default_rng(0)
    matrix, units = rng.normal(size=(LANES, 21)).astype(dtype), rng.permutation(LANES).astype("u4")
    for count in range(1, LANES + 1):
        tile, out = np.zeros((2, LANES, LANES), dtype)
        there_and_back(*(a.ctypes.data for a in (matrix, tile, units, out)), count, dtype(0))
        np.testing.assert_array_equal(tile[:, :count], matrix[:count, :LANES].T)
        np.testing.assert_array_equal(out[:count], matrix[:count, units])
        assert not out[count:].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dot_products(bits, dtype):
    @numba.njit
    def multiply(tile, left, right, out, zero):
        tile, left, out = pointer(tile, zero), pointer(left, np.uint32(0)), pointer(out, zero)
        store(out, 0, dots(tile, left, tile, pointer(right, np.uint32(0))))
        store(out, 1, dots_with(tile, left, tile))

    rng = np.random.default_rng(0)
    tile, out = rng.integers(-9, 9, (40, LANES)).astype(dtype), np.zeros((2, LANES), dtype)
    left, right = rng.integers(40, size=(2, LANES), dtype="u4")
    multiply(*(a.ctypes.data for a in (tile, left, right, out)), dtype(0))
    np.testing.assert_array_equal(out, [(tile[left] * tile[right]).sum(1), tile[left] @ tile[0]])
