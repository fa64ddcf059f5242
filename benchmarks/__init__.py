"""Speed beside a peer (`make bench`) and the fault campaign (`make faults`). docs/performance.md has the figures."""
