"""Looks after a dataset that exists: checks it, rebuilds its shards, and searches it for leaks and near copies."""
