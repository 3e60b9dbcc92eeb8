"""Forward passes: backends, batching, the prefix tree and the feature cache."""
