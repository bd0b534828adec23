"""Cases and tolerances, shared by the tests, `doctor` and the benchmarks."""
