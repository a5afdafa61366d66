"""From a stored state to ranked bundles and metrics."""
