"""The loops that alternate collecting and learning."""
