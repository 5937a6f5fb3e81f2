"""Code that runs in a policy's own interpreter. It may import no dependency but NumPy."""
