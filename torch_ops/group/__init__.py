"""The group norm."""
