"""Rejects a background that a normal distribution clearly does not describe."""

import numpy as np
from scipy.special import ndtr

from sklearn_uxai._game.categorical_columns import find_categorical_columns
from sklearn_uxai._game.game import Game
from sklearn_uxai._shapley.samplers.copula_imputation import count_effective_rows
from sklearn_uxai._statistics.copula import ColumnSupport
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats

# The fitted normal may put this much outside a column's range. For a uniform column it puts 8%
# there, for an exponential one 16%, and for a log-normal one 22%.
_MAX_OUTSIDE_FRACTION = 0.05
# A normal sample leaves about 2 rows' worth of mass outside its range, and this much once in 2,000.
_MAX_OUTSIDE_ROWS = 10
# The same limit for one tail, which detects a skewed column in 60 rows.
_MAX_TAIL_ROWS = 8
# The usual threshold for strong skewness. An exponential distribution has 2.
_MAX_SKEWNESS = 1.0
# The allowance for the sampling error of the skewness, in standard errors for normal data.
_SKEWNESS_STANDARD_ERRORS = 4
# The normal distribution generates no missing values, which matters once they are this common.
_MAX_MISSING_FRACTION = 0.05
# Keeps the message readable.
_MAX_LISTED_COLUMNS = 10


def check_normal_columns(game: Game, column_names: list[str]) -> None:
    """Raise unless a normal distribution could describe every column of the background."""
    rows = game.background.rows
    profile = ColumnProfile.from_table(rows)
    categorical_columns = find_categorical_columns(game.members, rows) | profile.levels.keys()
    counts = game.background.weights * count_effective_rows(game)
    problems = [
        f"{name!r} {problem}"
        for j, name in enumerate(rows.names or column_names)
        if (
            problem := _find_problem(
                profile.encode_column(rows, j), counts, j in categorical_columns
            )
        )
    ]
    if not problems:
        return
    if len(problems) > _MAX_LISTED_COLUMNS:
        problems[_MAX_LISTED_COLUMNS:] = [f"and {len(problems) - _MAX_LISTED_COLUMNS} more"]
    raise ValueError(
        "conditional='gaussian' would generate values unlike those of these columns: "
        f"{'; '.join(problems)}. Use conditional='copula', which keeps each column's distribution."
    )


def _find_problem(codes: Floats, counts: Floats, is_categorical: bool) -> str | None:
    """Return why a column is not normal, given the observations that each row stands for."""
    if len(np.unique(codes)) == 1:
        return None
    if is_categorical:
        return "is categorical"
    is_finite = np.isfinite(codes)
    missing_fraction = counts[~is_finite].sum() / counts.sum()
    if missing_fraction > _MAX_MISSING_FRACTION:
        return f"is missing in {missing_fraction:.0%} of the rows"
    values = codes[is_finite]
    counts = counts[is_finite]
    if not np.ptp(values):
        return None
    if len(ColumnSupport.from_codes(values, counts, is_ordered=True).levels):
        return "is discrete, or has one very common value"

    n_rows = counts.sum()
    deviations = values - np.average(values, weights=counts)
    z_scores = deviations / np.sqrt(np.average(deviations**2, weights=counts))
    skewness = np.average(z_scores**3, weights=counts)
    if abs(skewness) > _MAX_SKEWNESS + _SKEWNESS_STANDARD_ERRORS * np.sqrt(6 / n_rows):
        return f"has a skewness of {skewness:.1f}"
    tail_fractions = ndtr([z_scores.min(), -z_scores.max()])
    outside_fraction = tail_fractions.sum()
    has_truncated_tail = tail_fractions.max() > max(_MAX_OUTSIDE_FRACTION, _MAX_TAIL_ROWS / n_rows)
    if has_truncated_tail or outside_fraction > _MAX_OUTSIDE_FRACTION + _MAX_OUTSIDE_ROWS / n_rows:
        return f"is bounded, and {outside_fraction:.0%} of the draws would be outside its range"
    return None
