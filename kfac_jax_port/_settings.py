"""The constants of the method. docs/method.md says why, and the `constants` benchmark tests each.

A *factor* is one of the two second moments that K-FAC inverts, and a *refresh* runs the model on a batch to
measure them anew. A *block* is one parameter, or a kernel with its bias. A *lone* bias or scale belongs to no
kernel. A *table* is a parameter whose rows are looked up by id, and a *tied* table is also the decoder.
"""

# Damping, as a multiple of the factor's mean eigenvalue.
INPUT_DAMPING = 0.1
OUTPUT_DAMPING = 1.0
TABLE_OUTPUT_DAMPING = 5.0

# With `normalize=False` nothing but damping limits a step, so every block has this stronger damping instead.
TEXTBOOK_INPUT_DAMPING = 0.3
TEXTBOOK_OUTPUT_DAMPING = 3.0
TEXTBOOK_LOOKUPS = 3.0  # added to a row's mean lookups in a batch, which its step is divided by

# A running mean gives the value after `t` others the share max(FORGETTING / (t + FORGETTING), 1 / MEMORY).
FORGETTING = 20.0
MEMORY = 1000.0

# Clipping and momentum.
CLIP = 30.0  # a gradient is cut down to this many times the running RMS of its norm
LONGEST_STEP = 10.0  # one step changes a layer's output by at most this many times the rate
MOMENTUM_STEPS = 16.0  # the number of steps that momentum averages grows with √(1 + t / this)
MOST_MOMENTUM = 0.95  # momentum grows no further than this

# Layers. A feature is one entry of a layer's input.
LEAST_INPUT = 1.0  # a learned input may grow, so its squared norm counts as at least this
OWN_SCALE = 10.0  # a feature is damped as if its mean square were at most this many times the real one
RARE_FEATURE = 0.05  # a feature is rare if (mean absolute deviation)² ≤ this · (mean square)
VECTOR_SCALE = 0.2  # multiplies the rate of a lone bias or scale that has several entries
WEAK_DECAY = 0.1  # where a step shrinks with its parameter, weight decay does too, but not to below this
TIED_SCALE = 2.0  # multiplies `table_scale` for a table that is tied, or has another kind of block
USUAL_OUTPUT = 4.0  # a layer whose output or residual begins larger than this gets longer steps

# Tables. A row's step has the length σ / (√count / pace + slope / L), where `count` is its lookups so far.
# - The pace is the rate, times `table_scale` and √(t + FIRST_STEPS). Its term shortens steps as in Adagrad.
# - `L` is the typical loss of an example. Its term is the loss's bound: all rows together remove about `L` at
#   most.
# - σ is a factor of 1 or more that each table adapts by itself.
PRIOR_COUNT = 3.0  # added to `count` in that length, so that a new row's first steps are not too long
PRIOR_SQUARES = 9.0  # added to `count` in the running mean of a row's squared gradient
LEAST_LOSS = 0.25  # the typical loss that a refresh measures counts as at least this share of the mean loss
LOSS_SHARE = 0.5  # `L` is a running mean of those measurements, in which the newest has this share
LOSS_RISE = 1.25  # the most that one refresh may multiply `L` by
MANY_LOOKUPS = 30.0  # about `b` lookups in one batch tighten a row's bound by 1 + min(b / this, this)
SCALE_GAIN = 0.07  # the step size with which log σ is adapted
MOST_LOG_SCALE = 1.5  # the largest log σ

# Tables, where the data repeats. A row then forgets: it shrinks towards zero whenever it is looked up.
FORGET = 16.0  # over one epoch, a rare row is divided by exp(this · pace)
MOST_FORGOTTEN = 4.0  # the largest such exponent
REPEAT_BOOST = 8.0  # multiplies a rare row's pace in the length of its step, to make up for forgetting
REPEAT_BOUND = 3.0  # multiplies `L` in that length, for every row
FEW_LOOKUPS = 1000.0  # a row is rare if it has far fewer lookups than this in an epoch

# The rate from `schedule(steps, scale)`. `OPEN_` constants are for an open-ended run, which has `steps=None`.
RATE = 0.35  # the rate peaks at this / √(steps + FIRST_STEPS)
WARMUP = 0.05  # the share of `steps` over which it rises to that peak
OPEN_RATE = 0.2  # the rate at step `t` is this / √(t + FIRST_STEPS)
OPEN_WARMUP = 5.0  # the number of steps over which it rises to that value
OPEN_REPEAT = 0.3  # where the data repeats, it is also multiplied by max(1 / √epochs, this)
FIRST_STEPS = 16.0  # added to a number of steps before dividing by it, which keeps the first steps short
MOST_REPEAT_SCALE = 2.0  # where the data repeats, tables take the schedule's `scale` only up to this
LAYER_SCALE = 2.0  # a layer steps this many times the rate, times the RMS of its input if that is learned
SMALL_INPUT = 0.1  # the least that this RMS counts as
HEAD_START = 5.0  # the rate of a lone bias with `n` entries is at least about this / (n · (t + FIRST_STEPS))

# Factors are stale when they no longer fit the data.
STALE_RISE = 10.0  # a gradient whose norm has risen this many times sets off a refresh
STALE_FALL = 30.0  # so does one whose norm has fallen this many times
STALE_TRACE = 100.0  # a factor's average starts again if a fresh trace is this many times smaller
USUAL_DEPTH = 6.0  # a model that is `k` times this many kernels deep has `k` times as many early refreshes
