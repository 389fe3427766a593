"""From settings to results: each task builds its data, model and trainer, and one function runs any of them."""
