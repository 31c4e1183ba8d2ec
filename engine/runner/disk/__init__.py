"""The executor's half of the prefix cache on disk: it moves KV blocks to and from files, beside the steps."""
