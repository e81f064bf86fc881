"""Running agents on benchmarks and scoring them."""
