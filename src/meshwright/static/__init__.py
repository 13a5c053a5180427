"""Static mode: partition a planned graph into Programs, and run them."""
