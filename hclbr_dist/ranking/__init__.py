"""From a stored state to ranked bundles: candidates, features, the reranker and CECF."""
