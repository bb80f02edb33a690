"""From WARC files and HTML to the main text of each page."""
