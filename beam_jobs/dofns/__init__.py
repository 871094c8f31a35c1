"""The DoFns behind the transforms. Each runs one step on a worker."""
