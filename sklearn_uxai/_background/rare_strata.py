"""Puts the rows that hold a rare value in separate strata, so that no subsample misses them.

A row's output does not reveal a rare value that acts only together with another one. Yet a masked
row can combine the two, and then decide an attribution.

tests/estimators/test_few_events.py checks the values and the sampling intervals that result.
"""

import numpy as np

from sklearn_uxai._tables import Table
from sklearn_uxai._tables.frequencies import ValueFrequencies
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices

# The smallest subsamples of the background would hold less than one row with such a value.
_MAX_RARE_FREQUENCY = 0.02
# Each stratum takes draws from the others, so only those with the most extreme outputs are kept.
_MAX_STRATA = 8
# With more rare values, as in texts, most rows hold one, and they are not rare as a whole.
_MAX_RARE_COLUMNS = 64
# Enough rows to find the columns whose rare values are worth a stratum.
_N_SCREENED_ROWS = 4096
# Bounds the memory of those rows' frequencies, at 32 MB.
_MAX_SCREENED_ENTRIES = 2**22


def label_rare_strata(
    table: Table, weights: Floats, outputs: Floats, profile: ColumnProfile
) -> Indices | None:
    """Return each row's stratum, which is 0 if it has no rare value, or None if no row has one.

    A column's rare values form one stratum. `weights` sum to 1, and `outputs` are (row, class).
    """
    row_count = min(_N_SCREENED_ROWS, _MAX_SCREENED_ENTRIES // table.shape[1] + 1)
    indices = np.random.default_rng(0).permutation(len(table))[:row_count]
    sample = table.take(indices)
    sample_weights = weights[indices] / weights[indices].sum()
    frequencies = ValueFrequencies.from_table(sample, sample_weights, profile, np.empty(0, np.intp))
    is_rare = frequencies.look_up_rows(sample) < _MAX_RARE_FREQUENCY
    rare_weights = is_rare * sample_weights[:, None]
    column_weights = rare_weights.sum(axis=0)
    columns = np.flatnonzero((column_weights > 0) & (column_weights < _MAX_RARE_FREQUENCY))
    if not 0 < len(columns) <= _MAX_RARE_COLUMNS:
        return None
    deviations = np.square(outputs[indices] - weights @ outputs).sum(axis=1)
    order = np.argsort(-(deviations @ rare_weights)[columns], kind="stable")
    columns = columns[order[:_MAX_STRATA]]
    strata = np.zeros(len(table), np.intp)
    # A row with several rare values joins the stratum of the rarest.
    for stratum, j in enumerate(columns[np.argsort(-column_weights[columns])].tolist(), start=1):
        strata[frequencies.look_up_column(table, j) < _MAX_RARE_FREQUENCY] = stratum
    return strata
