"""Second-order histogram boosting, a module per step.

`binning` turns values into small integers, `histogram` sums gradients by bin, `splitting` finds
each node's best split, `tree` grows by a layer, and `partition` moves the rows down. Histograms add
up, so a layer can be grown from rows that are never in one place:

- `trainer` sums them over `shard`s that stay in memory, on threads or on other machines.
- `streaming` sums them over batches that pass by once.
"""
