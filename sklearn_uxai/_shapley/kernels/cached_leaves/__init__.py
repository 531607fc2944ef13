"""Exact Shapley values of shallow trees, from the background's cached classes at each leaf.

`leaf_tables.py` defines failure masks, slots and classes, and routes the background on every call
so that it can prune deep trees. Shallow trees have few classes, which `classes.py` lists once. A
call then routes only the explained rows, one at a time in `rows.py` or many in `blocks.py`, and
`matches.py` scores their masks against the classes. Both add the same terms in the same order, so
that a row's values do not depend on its batch, even by rounding.
"""
