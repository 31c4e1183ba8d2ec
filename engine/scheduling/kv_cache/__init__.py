"""Block tables for PagedAttention, and prefix caching over them."""
