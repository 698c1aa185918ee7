"""One small rule for each spelling. A rule that does not apply says why."""
