"""How a token is drawn, on any device: by the Gumbel-max trick, in its form as an exponential race.

Each candidate gets an arrival time: an exponential random number divided by its probability. The earliest wins. The
vocabulary is cut into chunks of `CHUNK_TOKENS` consecutive ids. The chunks race first, and then the tokens of the
winning chunk, so a draw needs only a few hundred random numbers.

The random number is a hash of a key made from the request's seed, the position in the sequence, and the candidate's id
(for a chunk, -1 minus its index). So batching and preemption cannot change a draw. A draft model and its target share
these numbers, so they often draw the same token, and the draft is accepted.
"""

CHUNK_TOKENS = 256

# The hash takes in one number at a time: `state + number * STEP` goes through the 32-bit finalizer of MurmurHash3.
STEP = 0x9E3779B1
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
UNIFORM_BITS = 23  # A uniform number is (bits + 0.5) / 2**23, which is exact in a float32 and is never 0 or 1.
