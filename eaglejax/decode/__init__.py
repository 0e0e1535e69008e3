"""The round (propose, verify, extend) and the loop around it."""
