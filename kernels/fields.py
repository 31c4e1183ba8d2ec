"""The columns of the sampler's input and output. Each sample has a row of float32 in both."""

# Input
TEMPERATURE = 0  # Zero is greedy.
TOP_K = 1  # Zero is no limit.
TOP_P = 2
MIN_P = 3
KEY_LOW = 4  # With `KEY_HIGH`, the random key of the request's choice. Each has 24 bits, which a float32 holds exactly.
WANTS_LOGPROB = 5
TOP_LOGPROBS = 6  # How many of the likeliest tokens to report.
GIVEN = 7  # For prompt log-probabilities: draw nothing, and report on the next token in the token table.
ADJUSTED = 8  # Whether any penalty, bias or mask applies. The columns below describe them.
REPETITION = 9
PRESENCE = 10
FREQUENCY = 11
PROMPT_LENGTH = 12
BIASES = 13  # How many entries of the row's bias table count.
MASKED = 14  # Whether the sample's mask of allowed tokens applies.
KEY_HIGH = 15
INPUTS = 16  # The length of a row.

# Output
MOST_TOP_LOGPROBS = 100
TOKEN = 0
RANK = 1  # Only for a `GIVEN` token: how many tokens are at least as likely.
LOGPROB = 2
TOP = 3  # Pairs of a token and its log-probability, likeliest first.
OUTPUTS = TOP + 2 * MOST_TOP_LOGPROBS  # The length of a row.
