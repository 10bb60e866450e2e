"""The forms in which things are shown: text, JSON, CSV and HTML. The commands, the TUI and the page share them."""
