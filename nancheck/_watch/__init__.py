"""What runs on healthy steps: probes, step boundaries, and the notes that a replay needs."""
