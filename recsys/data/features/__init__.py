"""From Arrow tables to table rows and scaled numbers, and the fitting of that mapping."""
