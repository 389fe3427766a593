"""What models are: their families, configs, weight names and heads. runners/ runs them, and checkpoint/ loads them."""
