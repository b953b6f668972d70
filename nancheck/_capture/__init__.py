"""What a replay needs: inputs, buffers, random state and noted calls."""
