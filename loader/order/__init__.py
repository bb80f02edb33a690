"""Which rows make each step, and which of them are a rank's."""
