"""ERNIE-SAT: fills in masked mel frames from the other frames and the aligned phones."""
