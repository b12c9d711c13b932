"""`make bench`: measures the figures of docs/performance.md in one run on one GPU."""
