"""Moving 16 samples between a sample-major matrix and a unit-major tile."""

from numba.core.types import CPointer, Record

from kpnn2_pyg.kernels.vectors.lanes import (
    LANES,
    Lanes,
    advance,
    compiled,
    inlined,
    keep,
    load,
    pointer,
    store,
)
from kpnn2_pyg.kernels.vectors.shuffles import read_block, write_block


@inlined
def tiles_of(job: Record, part: int) -> range:
    """The tiles that one thread works on."""
    tiles = (job.batch + LANES - 1) // LANES
    return range(tiles * part // job.parts, tiles * (part + 1) // job.parts)


@inlined
def rows_from(address: int, first: int, stride: int, zero: float) -> CPointer:
    """A pointer to row ``first`` of a matrix of ``zero``'s type."""
    return advance(pointer(address, zero), first * stride)


@compiled
def read_tile(
    rows: CPointer, stride: int, step: int, count: int, width: int, tile: CPointer
) -> None:
    """Fill ``width`` units from ``count`` rows, ``stride`` apart, with columns ``step`` apart."""
    done = 0
    if step == 1:
        done = width - width % LANES
        for column in range(0, done, LANES):
            read_block(advance(rows, column), stride, count, advance(tile, column * LANES))
        for column in range(done if count < LANES else 0):
            store(tile, column, keep(load(tile, column), count))
    elif stride == 1 and count == LANES:
        done = width
        for column in range(width):
            store(tile, column, load(advance(rows, column * step), 0))
    for column in range(done, width):
        for lane in range(LANES):
            if lane < count:
                tile[column * LANES + lane] = rows[lane * stride + column * step]
            else:
                tile[column * LANES + lane] = 0


@compiled
def write_tile(tile: CPointer, units: CPointer, width: int, rows: CPointer, count: int) -> None:
    """Write ``width`` listed units to ``count`` contiguous rows."""
    done = width - width % LANES
    for column in range(0, done, LANES):
        write_block(tile, advance(units, column), advance(rows, column), width, count)
    for column in range(done, width):
        for lane in range(count):
            rows[lane * width + column] = tile[units[column] * LANES + lane]


@compiled
def fill_tile(tile: CPointer, width: int, value: Lanes) -> None:
    for unit in range(width):
        store(tile, unit, value)


@compiled
def add_to_units(values: CPointer, width: int, tile: CPointer, units: CPointer) -> None:
    for column in range(width):
        store(tile, units[column], load(tile, units[column]) + load(values, column))
