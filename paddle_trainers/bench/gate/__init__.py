"""The statistics that judge a candidate against a base."""
