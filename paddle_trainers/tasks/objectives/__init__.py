"""For each kind of labelled row: its loss, its predictions and its scores."""
