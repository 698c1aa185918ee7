"""The names of the ways to lower an operation."""

from __future__ import annotations

import enum
from typing import NoReturn


class Strategy(enum.StrEnum):
    """Each member equals its name in plain words, such as "splice". Those of one choice stand together."""

    PUT_BY_FILL = "put by fill"
    PUT_BY_COUNTING = "put by counting"
    PUT_BY_PLAN = "put by plan"
    PUT_BY_PADDING = "put by padding"

    ELEMENTS_IN_BATCHES = "elements in batches"
    ELEMENTS_IN_A_PART = "elements in a part"
    ELEMENTS_BY_PLAN = "elements by plan"
    ELEMENTS_DIRECTLY = "elements directly"

    READ_BY_AXES = "read by axes"
    READ_BY_TUPLES = "read by tuples"
    READ_BY_OFFSETS = "read by offsets"

    TAKE_TRANSPOSED = "take transposed"
    TAKE_ELEMENTS = "take elements"
    TAKE_ROWS = "take rows"

    WRITE_A_RUN = "write a run"
    WRITE_BY_ORIGINS = "write by origins"
    WRITE_ROWS = "write rows"
    WRITE_ELEMENTS = "write elements"

    LAST_BY_COMPARING = "last by comparing"
    LAST_BY_TABLE = "last by table"

    WRITE_TOGETHER = "write together"
    SPLICE = "splice"
    INTERLEAVE = "interleave"
    SLICE_BY_INDEX = "slice by index"

    FILL_BY_ROWS = "fill by rows"
    FILL_BY_GATHER = "fill by gather"
    FILL_BY_WHERE = "fill by where"

    MASK_BY_COUNTING = "mask by counting"
    MASK_BY_ORIGINS = "mask by origins"
    MASK_BY_POSITIONS = "mask by positions"

    REDUCE_DISTINCT = "reduce distinct"
    REDUCE_BY_KERNEL = "reduce by kernel"
    REDUCE_BY_BUCKETS = "reduce by buckets"
    REDUCE_IN_AN_EXCERPT = "reduce in an excerpt"
    REDUCE_BY_SCATTER = "reduce by scatter"
    REDUCE_BY_SCAN = "reduce by scan"

    SMALL_AFTER_A_LOOK = "small after a look"
    ANY_SIZE_ALIKE = "any size alike"

    SUM_IN_LANES = "sum in lanes"
    SUM_IN_ONE_LANE = "sum in one lane"

    EXTREME_AFTER_A_LOOK = "extreme after a look"
    EXTREME_IN_BANKS = "extreme in banks"

    SORT_BY_KERNEL = "sort by kernel"
    SORT_IN_ROWS = "sort in rows"
    SORT_WHOLE = "sort whole"
    SORT_BY_MERGING = "sort by merging"

    TIES_BY_A_FIRST_SORT = "ties by a first sort"
    TIES_AFTER_A_LOOK = "ties after a look"
    TIES_BY_A_SECOND_SORT = "ties by a second sort"

    DISTINCT_BY_TABLE = "distinct by table"
    DISTINCT_BY_SORTING = "distinct by sorting"

    SEARCH_BY_KERNEL = "search by kernel"
    SEARCH_BY_HALVING = "search by halving"

    MEMBERS_BY_COMPARING = "members by comparing"
    MEMBERS_BY_SEARCHING = "members by searching"

    OWNERS_BY_TALLY = "owners by tally"
    OWNERS_BY_SEARCH = "owners by search"

    REPEAT_BY_KERNEL = "repeat by kernel"
    REPEAT_BY_OWNERS = "repeat by owners"

    GROUPS_BY_KERNEL = "groups by kernel"
    GROUPS_IN_BUCKETS = "groups in buckets"
    GROUPS_BY_OWNERS = "groups by owners"

    PRODUCTS_WRITTEN_OUT = "products written out"
    PRODUCTS_IN_A_LOOP = "products in a loop"

    @property
    def needs_kernels(self) -> bool:
        return self.value.endswith("by kernel")

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ValueError(f"unknown strategy {value!r}: choose from {', '.join(member.value for member in cls)}")
