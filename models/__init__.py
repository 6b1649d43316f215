"""Models: an input schema, an output schema and `predict`. Knows Arrow, and nothing of Beam."""
