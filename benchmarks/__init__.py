"""Speed, first-call time and memory of skimconv against its peers: `python -m benchmarks`."""
