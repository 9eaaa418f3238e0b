"""The steps that several jobs share: converting, calibrating and evaluating."""
