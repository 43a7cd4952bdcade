"""The constants of the method. docs/method.md gives the reasons; `benchmarks.constants` takes each out."""

# Damping, times the factor's mean eigenvalue; and the lookups a batch that it adds to every row's count.
INPUT_DAMPING, OUTPUT_DAMPING, PRIOR_LOOKUPS = 0.1, 1.0, 1.0
TABLE_OUTPUT_DAMPING = 3.0
LONE_DAMPING = 10.0  # on both sides of a head or a tower
# Without `normalize` nothing else bounds a step, so every block has these.
TEXTBOOK_INPUT_DAMPING, TEXTBOOK_OUTPUT_DAMPING, TEXTBOOK_LOOKUPS = 0.3, 3.0, 3.0

# A running mean gives the value after `t` others the share max(FORGETTING / (t + FORGETTING), 1 / MEMORY).
FORGETTING, MEMORY = 20.0, 1000.0
CLIP = 30.0  # times the gradient's running RMS
LONGEST_STEP = 10.0  # times the rate

MOMENTUM_STEPS, MOST_MOMENTUM = 16.0, 0.95

LEAST_INPUT = 1.0  # the squared norm that an input counts as having, if it can grow
OWN_SCALE = 10.0  # a feature's scale is at most this many times its mean square,
RARE_FEATURE = 0.05  # unless its mean deviation, squared, is under this share of that
VECTOR_SCALE, TOWER_SCALE = 0.2, 0.1  # times the rate
HEAD_SCALE = 3.0  # a head steps this many times as far, and its tables this many times less

PRIOR_VISITS = 3.0  # on which a row's gradient is taken to have had the table's usual size
MOST_REACH = 3.0  # how many times as far a rare row may step
COUNT_DECAY = 0.99

# Factors are stale if the gradient's norm has risen or fallen by this much, or their trace by the last.
STALE_RISE, STALE_FALL, STALE_TRACE = 10.0, 30.0, 100.0
