"""What `export` does differently for one library each. It never imports them."""
