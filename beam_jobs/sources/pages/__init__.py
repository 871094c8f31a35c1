"""From the bytes of a web page to its main text. The libraries are imported when the first page is read."""
