"""Other libraries, wrapped so that the harness can time them on our operands."""

# How the names begin of the peers whose times include sorting the tokens by expert.
SORTING = "humming with its sort"
