"""The scenarios, by topic. Each takes a `BenchContext` and returns rows; `runner` lists them."""
