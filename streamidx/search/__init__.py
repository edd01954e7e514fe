"""Exact top-k search. `searcher` takes text; `top_k` takes weighted queries and needs only the shards."""
