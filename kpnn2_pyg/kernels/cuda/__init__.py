"""The CUDA kernels, written in Triton. `backend` is their door."""
