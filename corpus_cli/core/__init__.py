"""What the stages and the loader share. Nothing here imports either of them."""
