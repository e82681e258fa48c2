"""Ranks that make one call together: how they agree, fail and give each other bytes."""
