"""The fitted encoder, which turns parsed columns into table rows and scaled numbers."""
