"""Every size at which the layers change from one way of computing to another.

None of them changes a result beyond rounding. The benchmarks in ``tests/benchmarks`` set them.
"""

# Threads. Below this much work, waking a second thread costs more than it saves.
SERIAL_EDGE_VISITS = 8192
SERIAL_ATTENTION_PRODUCTS = 65536
# Batch norm and the activation of one row cost as much as this many edges.
EDGES_PER_NORMED_ROW = 8

# Memory. From this many bytes, faulting in fresh pages would cost as much as the kernel.
HUGE_BYTES = 2**22
# Finished buffers of these sizes are kept for the next call.
REUSED_BYTES = range(2**20, 2**27)
# A state of this many units outgrows the cache, so sources are fetched ahead.
PREFETCH_FROM_UNITS = 2**16
# From this many inputs they are taken in blocks. Going forward, each edge of a longer run into
# one row would wait for the one before.
BLOCKS_FROM_INPUTS, LONGEST_RUN_IN_BLOCK = 2**17, 4

# From this many edges, a batch of one sample has kernels of its own.
SINGLE_FROM_EDGES = 8192

# A hop with this share of its possible edges is a matrix product, from this many samples.
DENSE_SHARE, DENSE_FROM_SAMPLES = 0.7, 128
# A stack calls its hops for the sake of a dense one only if they average this many edges.
DENSE_STACK_EDGES_PER_HOP = 4096
# A `MaskedLinear` of this many entries, with at most this share of ones, is multiplied sparsely.
SPARSE_MASK_FROM_ENTRIES, SPARSE_MASK_SHARE = 2**15, 0.25
# From this many values, a kernel mixes the channels of the inputs.
MIX_KERNEL_FROM_VALUES = 2**15
# Up to this many columns, a softmax is quicker without vectors than padded to one.
NARROW_SOFTMAX_COLUMNS = 4
# The kernels keep 128 bytes or more per unit, so an explainer's copies of the prior end here.
MOST_EXPLAINED_UNITS = 2**19
