"""One small rule for each pattern. A rule that does not apply says why."""
