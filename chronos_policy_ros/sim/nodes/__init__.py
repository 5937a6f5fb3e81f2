"""The nodes of the simulation and the benchmarks."""
