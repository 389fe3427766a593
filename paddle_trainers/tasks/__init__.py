"""For each task whose labels belong to a row: its loss, its predictions and its scores."""
