"""The constants of the method. docs/method.md gives the reasons; `benchmarks.constants` takes each out."""

# Damping, times the factor's mean eigenvalue.
INPUT_DAMPING, OUTPUT_DAMPING, TABLE_OUTPUT_DAMPING = 0.1, 1.0, 5.0
# Without `normalize` nothing else bounds a step, so every block has these. The last adds to a row's count.
TEXTBOOK_INPUT_DAMPING, TEXTBOOK_OUTPUT_DAMPING, TEXTBOOK_LOOKUPS = 0.3, 3.0, 3.0

# A running mean gives the value after `t` others the share max(FORGETTING / (t + FORGETTING), 1 / MEMORY).
FORGETTING, MEMORY = 20.0, 1000.0
CLIP = 30.0  # times the gradient's running RMS
LONGEST_STEP = 10.0  # times the rate

MOMENTUM_STEPS, MOST_MOMENTUM = 16.0, 0.95

LEAST_INPUT = 1.0  # the squared norm that an input counts as having, if it can grow
OWN_SCALE = 10.0  # a feature's scale is at most this many times its mean square,
RARE_FEATURE = 0.05  # unless its mean deviation, squared, is under this share of that
VECTOR_SCALE = 0.2  # times the rate
WEAK_DECAY = 0.1  # the most weight decay that a block which does not know its input takes in full
TIED_SCALE = 2.0  # times `table_scale`, for a table that does not find a scale of its own
USUAL_OUTPUT = 4.0  # a layer whose output or residual begins larger than this gets longer steps

# A row starts as if it had had this many lookups: for its step's length, and for its gradient's usual size.
PRIOR_COUNT, PRIOR_SQUARES = 3.0, 9.0
LEAST_LOSS = 0.25  # the typical loss of an example counts as at least this share of the mean
LOSS_SHARE, LOSS_RISE = 0.5, 1.25  # a refresh's share in the loss's mean, and the most that it may raise that
MANY_LOOKUPS = 30.0  # in a batch; a row with more has a tighter bound, by at most this factor
SCALE_GAIN, MOST_LOG_SCALE = 0.07, 1.5  # how quickly a table finds its scale, and how far that may grow

# Where the data repeats, a row forgets this many times its table's pace in an epoch. To make up for that,
# the evidence allows it steps so many times as long, and the loss so many.
FORGET, REPEAT_BOOST, REPEAT_BOUND = 16.0, 8.0, 3.0
MOST_FORGOTTEN = 4.0  # the logarithm of the most that a row is divided by in an epoch
FEW_LOOKUPS = 1000.0  # in an epoch; a row with many more does neither

# `schedule`. A run counts as `FIRST_STEPS` longer than it is, which keeps the first steps short.
RATE, WARMUP, OPEN_RATE, OPEN_WARMUP, FIRST_STEPS = 0.35, 0.05, 0.2, 5.0, 16.0
OPEN_REPEAT = 0.3  # the least that later epochs multiply the rate by, where the length is unknown
MOST_REPEAT_SCALE = 2.0  # of its `scale` that tables take, where the data repeats
LAYER_SCALE, SMALL_INPUT = 2.0, 0.1  # under it, a layer steps that many times its input's RMS, from this to 1
HEAD_START = 5.0  # and a lone bias at least this, over the steps

# Factors are stale if the gradient's norm has risen or fallen by this much, or their trace by the last.
STALE_RISE, STALE_FALL, STALE_TRACE = 10.0, 30.0, 100.0
