"""Jobs: settings, checks before launch, the graph, the commit and the command line."""
