"""Tree ensembles: importers, one representation, and the kernels that score it.

An importer describes each `Tree` in its library's own numbering. `Forest.of` checks and flattens
them, and a `ForestKernel` scores the forest on Arrow columns. No `Model` is needed for that:

    stump = Tree(
        left=[1, -1, -1], right=[2, -1, -1], feature=[0, 0, 0], threshold=[0.5, 0, 0],
        missing_left=[True, False, False], value=[0, -1.0, 1.0],
    )
    forest = Forest.of([stump], feature_count=1, base=np.zeros(1, np.float32), rounds_input=True)
    margins = ForestKernel(forest).margins(pa.record_batch({"x": [0.2, 0.7, None]}))

Rows go left on `value <= threshold`. For a split on equality or on a set, give the node the
threshold +inf, so that all go left, and `Flips.of_codes`, so that the members go right. Vector
leaves are a `value` of shape [nodes, width]. Multiply a tree's weight into its values.

Each of `importers/` returns `ImportedTrees`: the forest, its `TreeHead`, its `Library`, and what it
did not know. From these an `Engine` decides whether `kernels/` or the library scores, which is the
only fallback, and `TreeModel` makes that a `Model`. Where a forest is slow to prepare, a
`DeferredKernel` leaves the first rows to the library.
"""
