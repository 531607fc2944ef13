"""One interface over the supported input containers: arrays, sparse matrices and data frames."""

from sklearn_uxai._tables.base import Table
from sklearn_uxai._tables.containers import as_table, copy_if_mutable

__all__ = ["Table", "as_table", "copy_if_mutable"]
