"""A TokenLoader inside other people's trainers. Each module imports its own trainer, and this one imports none."""
