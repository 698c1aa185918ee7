"""What can be known of a graph. These read it, and change nothing that it computes."""
