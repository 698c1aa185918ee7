"""The thresholds at which one strategy overtakes another. They change the speed, never the answer."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Sizes are counted in elements."""

    # Below this the number of nodes matters more than the speed of each.
    small: int = 4096
    # From this, a further node is repaid by writing an index for each element as int32, not int64.
    large: int = 2**21
    # On a CPU, moving a row costs about as much as moving this many elements one by one.
    short_row: int = 4
    # Handling one element in this many costs little beside a pass over the data, however it is done.
    negligible_share: int = 256

    # Offsets cost a table as long as each indexed axis, which a few reads of a huge tensor cannot repay.
    longest_table: int = 2**16

    # ScatterND gives a GPU only one thread for each row.
    widest_row: int = 256
    # On a CPU, ScatterElements writes this many elements in the time of the further nodes that rows need.
    few_written: int = 512
    # Cutting and joining pays where at least one position in this many is replaced.
    splice_share: int = 16

    # On CUDA, CumSum runs on one block of threads at best. It suits few rows, or rows long enough to outweigh it.
    longest_count: int = 4096
    long_row: int = 256
    # If set, a longer count is cut into rows of this width, which are summed side by side.
    count_width: int | None = None

    # Sorting has a fixed cost, for which ScatterElements reduces about this many elements.
    few_reduced: int = 16_384
    # Updates are few where the data is this many times larger.
    sparse_share: int = 16
    # The most copies of a target that the threads of a CPU add into, side by side.
    lanes: int = 8
    # A block this large is still in the cache when it is reduced.
    block: int = 2**18
    # The most rows into which keys are cut, to be sorted apart and merged.
    sort_rows: int = 64
    # Integers are sorted in rows if each value in their range occurs this often on average.
    fewest_ties: int = 2
    # Sorting this many again costs less than a look at whether that is needed.
    few_sorted: int = 256
    # A table may be this many times as long as the integers that it counts.
    table_share: int = 4
    # Comparing with this many values, one by one, beats sorting and searching them.
    few_compared: int = 16

    # A loop of up to this many steps is written out.
    most_unrolled: int = 32

    # A CPU copies about this many elements in the time that ScatterND takes for one tuple of coordinates.
    tuple_cost: int = 64
    # The most writes of a chain that are made as one.
    most_edits: int = 256

    # A longer Concat is worth a kernel on a GPU. Shapes, which the host should keep, are far shorter.
    short_join: int = 1024
    # So is a longer CumSum.
    short_scan: int = 1024
    # So many reductions with the same destinations gain by taking their edges in sorted order. With two or three, the
    # sort makes them 1.3 to 1.5 times slower on the CPU.
    layers_that_repay_a_sort: int = 4
    # A program takes in a product with a matrix of K by N if K * N / (K + N) is at most this.
    widest_fused_product: int = 64

    # Reading a whole line anew beats scattering into it where at least one position in this many is written.
    origins_share: int = 5
    # The most writes to one layer of a cache that a read or a later write is compared with.
    most_overlaps: int = 8
    # Where TopK has a limit, a longer sort merges runs whose length is this power of two.
    sorted_run_bits: int = 11
