"""The parts of the page, as HTML. They only format."""
