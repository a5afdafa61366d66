"""Files people have, turned into a dataset. Owns the dataset format."""
