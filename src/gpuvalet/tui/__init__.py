"""`gpu top`."""
