"""Speed and memory, as ratios to a plain step. Run `python -m benchmarks [suite ...]`."""
