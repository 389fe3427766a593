"""Every config key, declared once. Nothing here imports Paddle."""
