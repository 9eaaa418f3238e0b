"""The steps of `release`: open the source, plan each type, write the missing ones, and measure them."""
