"""`fisher`, the operator that it returns, and that operator's spectrum."""
