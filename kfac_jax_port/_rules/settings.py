"""The constants of the method. docs/method.md gives the reasons."""

INPUT_DAMPING = 0.3  # times the factor's mean eigenvalue
OUTPUT_DAMPING = 3.0
FALLBACK_DAMPING = 0.1
PRIOR_LOOKUPS = 3.0  # a batch, added to every row's count
ROW_CAP = 2.0  # times the typical row's step
DECODER_SCALE, TIED_SCALE = 3.0, 2.0  # a tied table's comes on top of `table_scale`
DECODER_OUTPUTS, DECODER_RATIO = 1024, 8  # a decoder has more outputs than this, and than this many an input
COUNT_DECAY = 0.99
