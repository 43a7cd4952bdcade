"""The bags in a model, found from how it depends on the rows that it looks up."""

from kfac_jax_port._tracing.bags.search import with_bags as with_bags
