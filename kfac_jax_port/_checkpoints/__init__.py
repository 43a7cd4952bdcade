"""`migrate`: states of older formats, and of parameters that have grown."""
