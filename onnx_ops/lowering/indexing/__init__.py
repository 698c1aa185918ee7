"""Reading and overwriting: from indices and masks to a plan, and from a plan to gathers and scatters."""
