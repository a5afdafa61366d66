"""Ray Train and Ray tasks. The only importer of Ray."""
