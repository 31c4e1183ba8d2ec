"""The columns of the sampler's input and output. Both are float32 matrices, with a row per sampled position."""

# Input. A "whether" column holds 0 or 1.
TEMPERATURE = 0  # Zero means greedy decoding.
TOP_K = 1  # Zero means no limit.
TOP_P = 2
MIN_P = 3
KEY_LOW = 4  # With `KEY_HIGH`, the seed of the sequence's random draws. Each has 24 bits, so it is exact in float32.
WANTS_LOGPROB = 5
TOP_LOGPROBS = 6  # How many of the likeliest tokens to report.
GIVEN = 7  # Whether to score the prompt's next token instead of drawing one, for prompt log-probabilities.
ADJUSTED = 8  # Whether any penalty, logit bias or mask applies. `REPETITION` to `MASKED` describe these adjustments.
REPETITION = 9  # This column and the next two are the penalties.
PRESENCE = 10
FREQUENCY = 11
PROMPT_LENGTH = 12  # The presence and frequency penalties count only the tokens after the prompt.
BIASES = 13  # The number of logit biases in the sequence's row of the bias table.
MASKED = 14  # Whether the sample's mask of allowed tokens applies.
KEY_HIGH = 15  # See `KEY_LOW`.
INPUTS = 16  # The number of input columns.

# Output
MAX_TOP_LOGPROBS = 100
TOKEN = 0
RANK = 1  # Set only for a `GIVEN` token: how many tokens are at least as likely.
LOGPROB = 2
TOP = 3  # From this column on come pairs of a token and its log-probability, likeliest first.
OUTPUTS = TOP + 2 * MAX_TOP_LOGPROBS  # The number of output columns.
