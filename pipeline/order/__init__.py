"""Which record comes when, and with which random draws."""
