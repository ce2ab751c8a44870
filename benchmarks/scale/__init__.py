"""What Rescind costs in memory and CPU, how that grows, and what a million runs would need."""
