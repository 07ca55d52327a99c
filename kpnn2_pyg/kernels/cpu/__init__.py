"""The CPU kernels, compiled by Numba. `backend` is their door."""
