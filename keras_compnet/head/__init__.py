"""`CompNetHead`: the paper's layers on each feature grid, and what the default recipe adds to them."""
