"""The network and its sampler. Requires torch."""
