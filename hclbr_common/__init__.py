"""Plumbing that both packages use: storage, errors, options, progress and hashing."""
