"""The work behind the public functions, on arguments that `api` has read. Most of it is a run of `optimize`."""
