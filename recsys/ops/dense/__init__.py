"""The towers' dense layers: matrix products, the feature interaction, attention and AdamW."""
