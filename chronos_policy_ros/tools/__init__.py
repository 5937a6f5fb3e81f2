"""Tools that an operator runs against a live stack."""
