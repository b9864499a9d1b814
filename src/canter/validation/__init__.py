"""The runs that show whether an algorithm converges, and the records that they leave."""
