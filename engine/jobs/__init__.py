"""Jobs: their records, and starting, following and cancelling them."""
