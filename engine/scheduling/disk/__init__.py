"""Decides which KV blocks go to the prefix cache on disk, and which come back. The executors move the blocks.

A resume point is a number of leading blocks after which a sequence can continue. Full attention needs all the blocks
before that point. A sliding window also needs its last blocks there, and a recurrent layer needs its state there.
"""
