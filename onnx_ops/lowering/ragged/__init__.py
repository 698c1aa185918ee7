"""Groups of neighbouring rows, whose lengths come from the data."""
