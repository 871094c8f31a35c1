"""The DoFns behind the transforms. Each runs one stage on a worker."""
